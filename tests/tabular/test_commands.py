"""`numvalue fit` and `numvalue predict`."""

import csv
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import numvalue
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

    assert list(results) == ["numvalue", "mean", "ridge", "boosted trees"] and all(map(printed.out.count, results))
    assert results["numvalue"]["rmse"] == pytest.approx(np.sqrt(((held["prediction"] - held["price"]) ** 2).mean()))
    assert results["numvalue"]["coverage"] == held["price"].between(held["low"], held["high"]).mean()
    assert len(held) == 24 and results["ridge"]["r2"] > 0.99 > results["boosted trees"]["r2"] > 0.8
    assert "size: a number; town: 3 categories." in printed.err and "have no name" in printed.err
    assert Path("run/predicted-against-true.png").read_bytes()[1:4] == b"PNG"
    assert "in use" in fit(cli, status=2).err and "numvalue predict" in cli("generate", "run", "1", status=2).err
    assert json.loads(cli("eval", "run", "--json").out)["methods"]["numvalue"]["mae"] == results["numvalue"]["mae"]

    monkeypatch.setattr("numvalue.tabular.files.PIECE", 50)
    expected = numvalue.NumValueRegressor.load("run").predict(TABLE)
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
        assert list(found["prediction"]) == pytest.approx(expected, rel=1e-5)
        assert list(found["TOWN"][:2]) == ["Århus", "=1+1" if "parquet" in out else "'=1+1"]

    for encoding in ("cp1251", "utf-16", "utf-8"):
        Path(f"{encoding}.csv").write_text("size,town,note\n3,Bern,Коробка\n", encoding=encoding)
        cli("predict", "run", f"{encoding}.csv", "--out", f"out/{encoding}.csv")
        assert "\n3,Bern,Коробка," in Path(f"out/{encoding}.csv").read_text(encoding=encoding)

    cli("predict", "run", "b.csv", "--out", "commas.parquet")  # its cells stay text, with their commas
    cli("predict", "run", "commas.parquet", "--out", "again.parquet")
    assert list(pd.read_parquet("again.parquet")["numvalue_prediction"]) == pytest.approx(expected, rel=1e-5)
    assert "End its name in .csv" in cli("predict", "run", "a.csv", "--out", "x.xlsx", status=2).err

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


@pytest.mark.parametrize(
    ("text", "mark", "cells"),
    [
        ("x;y\n1,250;0,125\n", None, ["1.250", "0.125"]),
        ("x;y\n1.250;3,5 kg\n", None, ["1250", "3.5 kg"]),
        ("x;y\n1,250;3\n", "point", ["1,250", "3"]),
        ('x,y\n"1,250",3\n', None, ["1,250", "3"]),
        ('x,y\n"1,25",3\n', None, ["1.25", "3"]),
    ],
)
def test_a_file_has_one_decimal_mark(tmp_path, text, mark, cells):
    (tmp_path / "t.csv").write_text(text)

    file = TableFile(tmp_path / "t.csv", ["x"], mark)

    assert file.cells(next(file.pieces()), ["x", "y"]).iloc[0].tolist() == cells


def test_without_the_extra_the_message_names_it(cli, monkeypatch):
    for module in ("numvalue.tabular.regressor", "numvalue.tabular.report"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.delattr("numvalue.tabular.report", raising=False)
    for module in ("sklearn.base", "sklearn.ensemble"):
        monkeypatch.setitem(sys.modules, module, None)

    assert "the tables extra" in fit(cli, status=2).err
    with pytest.raises(ImportError, match="the tables extra"):
        numvalue.NumValueRegressor()
