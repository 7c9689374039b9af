"""`numvalue fit` and `numvalue predict`."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import numvalue
from numvalue.tabular.columns import Oddities
from numvalue.tabular.files import TableFile

TOY = "--models 1 --max-steps 2 --set backbone.config.num_hidden_layers=1".split()  # noqa: SIM905
SIZES = np.random.default_rng(0).uniform(1, 3000, 120).round(2)
TABLE = pd.DataFrame({"size": SIZES, "town": ["Århus", "=1+1", "Köln"] * 40, "id": [f"{n:03}" for n in range(120)]})
TABLE["price"] = -2.5 * SIZES


def fit(cli, name="t.csv", *options, status=0):
    return cli("fit", name, "--target", "price", "--out", "run", *TOY, *options, status=status)


def test_fit_reports_what_it_saved_and_predict_keeps_every_row(cli, monkeypatch):
    TABLE.to_csv("t.csv")
    printed = fit(cli, "t.csv", "--ignore", "ID")
    results, held = json.loads(Path("run/results.json").read_text())["methods"], pd.read_csv("run/held-out.csv")

    assert list(results) == ["numvalue", "our models", "boosted trees", "ridge", "mean"]
    assert all(map(printed.out.count, [*results, "Weight", "Importances"])) and results["ridge"]["weight"] > 0.9
    assert list(held) == ["size", "town", "price", "prediction", "low", "high"]  # and no ignored cell
    assert results["numvalue"]["rmse"] == pytest.approx(np.sqrt(((held["prediction"] - held["price"]) ** 2).mean()))
    assert results["numvalue"]["coverage"] == held["price"].between(held["low"], held["high"]).mean()
    assert len(held) == 24 and results["ridge"]["r2"] > 0.999 > results["boosted trees"]["r2"] > 0.9
    assert "size: a number; town: 3 categories." in printed.err and "have no name" in printed.err
    assert [path.read_bytes()[1:4] for path in Path("run").glob("*.png")] == [b"PNG"] * 2
    assert "in use" in fit(cli, status=2).err and "numvalue predict" in cli("generate", "run", "1", status=2).err
    assert json.loads(cli("eval", "run", "--json").out)["methods"]["numvalue"]["mae"] == results["numvalue"]["mae"]

    monkeypatch.setattr("numvalue.tabular.files.PIECE", 50)
    expected = numvalue.NumValueRegressor.load("run").predict(TABLE)
    expected = pytest.approx(expected, abs=0.1)
    new = TABLE[["id", "town", "size"]].rename(columns=str.upper)
    new.to_csv("a.csv", index=False)
    new.to_csv("b.csv", index=False, sep=";", decimal=",", encoding="cp1252")
    new.to_csv("c.txt", index=False, sep="\t", encoding="utf-16")
    new.to_parquet("d.parquet")
    for name, out in (("a.csv", "a.tsv"), ("b.csv", "b.csv"), ("c.txt", "c.parquet"), ("d.parquet", "d.parquet")):
        assert "unseen" not in cli("predict", "run", name, "--out", f"out/{out}", "--interval", "0.5").err
        form = {"sep": ";", "decimal": ",", "encoding": "cp1252"} if out == "b.csv" else {"sep": "\t"}
        read = (
            pd.read_parquet
            if "parquet" in out
            else lambda path, form=form: pd.read_csv(path, dtype={"ID": str}, **form)
        )
        found = read(f"out/{out}")
        assert list(found) == [*new, "prediction", "low", "high"] and list(found["ID"]) == list(new["ID"])
        assert list(found["prediction"]) == expected
        assert list(found["TOWN"][:2]) == ["Århus", "=1+1" if "parquet" in out else "'=1+1"]

    for encoding in ("cp1251", "utf-16", "utf-8"):
        Path(f"{encoding}.csv").write_text("size,town,note\n3,Bern,Коробка\n", encoding=encoding)
        cli("predict", "run", f"{encoding}.csv", "--out", f"out/{encoding}.csv")
        assert "\n3,Bern,Коробка," in Path(f"out/{encoding}.csv").read_text(encoding=encoding)

    cli("predict", "run", "b.csv", "--out", "commas.parquet")  # its cells stay text, with their commas
    cli("predict", "run", "commas.parquet", "--out", "again.parquet")
    assert list(pd.read_parquet("again.parquet")["numvalue_prediction"]) == expected
    assert "End its name in .csv" in cli("predict", "run", "a.csv", "--out", "x.xlsx", status=2).err

    for labels in ([71, 5, 38], range(4, 10, 2)):
        new[:3].set_axis(labels).to_parquet("labelled.parquet")
        cli("predict", "run", "labelled.parquet", "--out", out := f"labelled-{labels[0]}.parquet")
        assert list(pd.read_parquet(out)["__index_level_0__"]) == list(labels)
    Path("miles.csv").write_text('size,town,other\n"1,200",Köln,"5,6"\n1200,Köln,2.5\n')
    cli("predict", "run", "miles.csv", "--out", "miles-out.csv")
    first, second = pd.read_csv("miles-out.csv", dtype=str)["prediction"]
    assert first == second and float(first) == pytest.approx(-3000, abs=30) and len(first) <= 9

    new.drop(columns="TOWN").to_csv("e.csv")
    assert "no header names the column 'town'" in cli("predict", "run", "e.csv", "--out", "x.csv", status=2).err
    assert "exists" in cli("predict", "run", "a.csv", "--out", "a.csv", status=2).err
    assert "coverage is 1.5" in cli("predict", "run", "a.csv", "--out", "x.csv", "--interval", "1.5", status=2).err
    assert "begin with 'numvalue_'" in cli("predict", "run", "out/a.tsv", "--out", "twice.csv").err
    assert next(csv.reader(Path("twice.csv").read_text().splitlines()))[-4:-2] == ["high", "numvalue_prediction"]
    assert not Path("x.csv").exists()


ROWS = "".join(f"{n},{n}\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "t.csv is empty"),
        ("x,price\n", "t.csv has no rows"),
        ("x,cost\n1,2\n", "no header names the column 'price'"),
        ("price\n1\n", "no column to learn from"),
        ("x,X,price\n1,2,3\n", "two columns are named 'x'"),
        (f"x,price\n{ROWS}7,\n", "t.csv, line 32: the target is missing"),
        (f"x,price\n{ROWS}7,ask\n", "t.csv, line 32: the target 'ask' is not a finite number"),
        ("x,price\n" + "1,5\n" * 30, "The target is 5 in every row"),
        ("x,price\n1,2\n3,4\n", "leaves 1 rows to learn from"),
        (f"x,price\n{ROWS}price,x\n", "line 32 is a second header"),
        ("x;price\n1,250;3\n", "'1,250' (t.csv, line 2) may have a decimal mark"),
        ("x;price\n1,5;2.5\n", "has a decimal comma, but '2.5' (t.csv, line 2) has a decimal point"),
        (
            "x,price\n" + "".join(f"a {'bc'[n % 2] * n},{n}\n" for n in range(30)) + "a " * 2000 + ",1\n",
            "line 32: the row",
        ),
    ],
)
def test_a_bad_table_gets_one_message_and_leaves_no_model(cli, text, message):
    Path("t.csv").write_text(text)

    printed = fit(cli, status=2)

    assert message in printed.err and printed.err.count("Error:") == 1 and not list(Path().glob("run/*"))


def test_the_fits_decimal_mark_comes_from_the_columns_that_it_reads_and_holds_later(cli):
    rows = "".join(f"{n},5;{n * 10};{'2.5' if n else 'x'}\n" for n in range(40))
    Path("t.csv").write_text(f"litres;price;other\n{rows}Company;7800;\n")
    Path("new.tsv").write_text("litres\tid\n4,375\t1\n")

    printed = fit(cli, "t.csv", "--ignore", "other", "--holdout", "0", "--no-blend")
    cli("predict", "run", "new.tsv", "--out", "out.parquet")

    model = numvalue.NumValueRegressor.load("run")
    (expected,) = model.predict(pd.DataFrame({"litres": [4.375]}))
    assert pd.read_parquet("out.parquet")["prediction"][0] == pytest.approx(expected, abs=0.1)
    assert model.predict(pd.DataFrame({"litres": ["4,375", "4375"]})).tolist()[0] == pytest.approx(expected)
    assert "left out. The first is t.csv, line 42" in printed.err and "Importances" in printed.out
    assert model.weights_ == {"our models": 1} and not list(Path("run").glob("trees*"))


@pytest.mark.parametrize(
    "top", ["Sales,,\nregion,staff,sales", "Sales,2024,\n\nregion,staff,sales", 'region,"staff\n(full time)",sales']
)
def test_a_header_is_found_below_a_title_and_over_a_line_break(top):
    Path("t.csv").write_text(f"{top}\nNorth,3,30\n")

    (piece,) = TableFile(Path("t.csv"), ["sales"]).pieces()

    assert piece.to_numpy().tolist() == [["North", "3", "30"]] and piece.columns[1].startswith("staff")
    assert piece.index[0] == f"t.csv, line {top.count(chr(10)) + 2}"


def test_a_workbook_has_its_table_on_one_sheet(cli):
    def write(*names):
        with pd.ExcelWriter("t.xlsx") as book:
            pd.DataFrame({"about": ["prices"]}).to_excel(book, sheet_name="Notes")
            for name in names:
                TABLE[:2].to_excel(book, sheet_name=name, startrow=2, index=False)

    write("2023")
    (piece,) = TableFile(Path("t.xlsx"), ["price"]).pieces()
    assert piece.iloc[0].tolist() == TABLE.iloc[0].tolist() and piece.index[0] == "t.xlsx, row 4"
    write("2023", "2024")
    assert "on 2 sheets" in fit(cli, "t.xlsx", status=2).err
    Path("t.xlsx").rename("t.csv")
    assert "is an Excel workbook" in fit(cli, status=2).err
    Path("t.xlsx").write_text("price\n1\n")
    assert "Cannot read t.xlsx" in fit(cli, "t.xlsx", status=2).err


CELLS = {
    "size": st.integers(-(10**6), 10**6).map(lambda n: n / 8),
    "count": st.integers(0, 50),
    "weight": st.integers(1, 5000).map("{:,} kg".format),
    "town": st.sampled_from(["Zürich", "None", "a, b", 'x "y"']),
    "sold": st.booleans(),
    "when": st.integers(0, 4000).map(lambda n: pd.Timestamp("2022-01-01") + pd.Timedelta(hours=6 * n)),
    "note": st.lists(st.sampled_from(["old", "new", "é", "3", "door;"]), min_size=2, max_size=6).map(" ".join),
}


def test_a_table_gives_the_same_predictions_from_every_kind_of_file():
    rng, hours = np.random.default_rng(0), pd.date_range("2022-01-01", periods=60, freq="66h")
    notes = [" ".join(rng.choice(["old", "new", "é", "3", "door;"], 5)) for _ in range(60)]
    train = {"size": rng.normal(size=60) * 5e4, "count": rng.integers(50, size=60), "when": hours, "note": notes}
    train |= {"weight": [f"{80 * n} kg" for n in range(60)], "sold": rng.random(60) < 0.5}
    train = pd.DataFrame(train | {"town": ["Zürich", "None", "a, b", 'x "y"'] * 15})
    model = numvalue.NumValueRegressor(n_models=1, max_steps=2, overrides={"backbone.config.num_hidden_layers": 1})
    ensemble = model.fit(train, train["count"] + train["sold"] * 20 + hours.hour)._ensemble

    @settings(max_examples=6)
    @given(st.lists(st.fixed_dictionaries({name: st.none() | each for name, each in CELLS.items()}), max_size=4))
    def check(rows):
        table = pd.concat([pd.DataFrame(rows, columns=list(train)), train[:1]], ignore_index=True).infer_objects()
        table = table.dropna(how="all")
        table.to_csv("t.csv", index=False), table.to_excel("t.xlsx", index=False), table.to_parquet("t.parquet")
        arrow = pq.read_table("t.parquet")
        pq.write_table(arrow.set_column(3, "note", arrow["note"].cast(pa.string_view())), "view.parquet")
        expected = pytest.approx(model.predict(table), rel=1e-6)
        for name in ("t.csv", "t.xlsx", "t.parquet", "view.parquet"):
            file = TableFile(Path(name), list(train))
            assert (
                ensemble.predict(file.cells(next(file.pieces()), list(train)), None, Oddities.none()).mean == expected
            )
        assert model.predict(pd.read_csv("t.csv")) == expected and model.predict(arrow) == expected

    check()


def test_without_the_extra_the_message_names_it(cli, monkeypatch):
    TABLE.to_csv("t.csv")
    for module in ("numvalue.tabular.regressor", "numvalue.tabular.classic"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    for module in ("sklearn.base", "lightgbm"):
        monkeypatch.setitem(sys.modules, module, None)

    assert "the tables extra" in fit(cli, status=2).err
    with pytest.raises(ImportError, match="the tables extra"):
        numvalue.NumValueRegressor()
