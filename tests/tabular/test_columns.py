"""From cells to typed columns, their fields and prompts."""

import datetime as dt
import unicodedata

import numpy as np
import pandas as pd
import pytest
from pydantic import TypeAdapter

from numvalue import NumValueError
from numvalue.tabular.cells import split
from numvalue.tabular.columns import AnyColumn, Oddities, column_of, read, upgraded
from numvalue.tabular.facts import Facts, Settings
from numvalue.tabular.marks import Marks, with_points
from numvalue.tabular.networks import Networks
from numvalue.tabular.target import Transform

START = pd.Timestamp("2022-01-01")
TRAINED = {
    "plain": lambda n: n / 100,
    "euros": lambda n: f"{'-' * (n % 2)}€{n * 10}.00",
    "accounts": lambda n: f"€({n * 10}.00)" if n % 2 else f"€{n * 10}.00",
    "kg": lambda n: f"{n} kg",
    "percent": lambda n: f"{n}%",
    "height": lambda n: f"{n % 7}ft {n % 12}in",
    "flag": lambda n: n % 2,
    "truth": lambda n: ["TRUE", "FALSE"][n % 2],
    "town": lambda n: ["Zürich", "Bern", "None", "007"][n % 4],
    "genes": lambda n: ["AA", "Aa", "aa"][n % 3],
    "day": lambda n: f"{START + pd.Timedelta(days=5 * n):%Y-%m-%d}",
    "british": lambda n: f"{START + pd.Timedelta(days=5 * n):%d/%m/%Y}",
    "american": lambda n: f"{START + pd.Timedelta(days=5 * n):%m/%d/%y %I:%M %p}",
    "hour": lambda n: str(START + pd.Timedelta(hours=101 * n)),
    "tokyo": lambda n: (START + pd.Timedelta(hours=101 * n)).tz_localize("Asia/Tokyo"),
    "offset": lambda n: f"{START + pd.Timedelta(hours=101 * n)}+09:00",
}


def stored(cells):
    """As a saved folder has it."""
    return TypeAdapter(AnyColumn).validate_json(column_of("x", pd.Series(cells)).model_dump_json())


def trained(name):
    return stored([TRAINED[name](n) for n in range(100)])


def fields(column, cell, odd=None):
    return [values.tolist()[0] for values in column.read(pd.Series([cell], [7]), odd or Oddities.none())]


@pytest.mark.parametrize(
    ("cell", "values", "rest"),
    [
        ("74 bhp", [74], "bhp"),
        ("190Nm@ 2,000rpm", [190, 2000], "Nm@ rpm"),
        ("-$1,234.50", [-1234.5], "$"),
        ("(12.50)", [-12.5], ""),
        ("12.5-", [-12.5], ""),
        ("−3e2", [-300], ""),
        ("1 234 567.5", [1234567.5], ""),
        ("1'234", [1234], ""),
        ("12,34,567", [1234567], ""),
        ("\uff12\uff0e\uff15", [2.5], ""),
        ("N/A", [], ""),
        ("#DIV/0!", [], ""),
        ("SI2", [], "SI2"),
    ],
)
def test_a_cells_numbers(cell, values, rest):
    assert split(cell, 9) == (values, rest)


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (lambda n: n / 4 if n % 5 else None, "a number"),
        (lambda n: f"{n} bhp" if n % 5 else "NA", "a number in bhp"),
        (lambda n: f"{n}.5 {'kmpl' if n % 2 else 'km/kg'}", "a number and 2 categories"),
        (TRAINED["height"], "2 numbers"),
        (TRAINED["accounts"], "a number in €"),
        (lambda n: START + pd.Timedelta(days=n) if n % 9 else None, "a date"),
        (TRAINED["british"], "a date, day first"),
        (TRAINED["american"], "a date, month first"),
        (TRAINED["tokyo"], "a date and time in Asia/Tokyo"),
        (lambda n: f"{1950 + n}-{(51 + n) % 100:02}", "2 numbers"),
        (lambda n: f"1.{n % 9 + 1}.{10 + n // 9}", "text"),
        (lambda n: ["<1H OCEAN", "INLAND", "NA"][n % 3], "3 categories"),
        (lambda n: ["May", "June", "March"][n % 3], "3 categories"),
        (lambda n: n % 2 == 0, "true or false"),
        (lambda n: f"word {'abcdefghij'[n % 10]}{'klmnopqrst'[n // 10]} with 2% fat", "text"),
        (lambda n: "same", "constant"),
        (lambda n: None, "constant"),
    ],
)
def test_a_columns_kind(cell, kind):
    assert stored([cell(n) for n in range(100)]).kind == kind


@pytest.mark.parametrize(
    ("name", "cell", "expected"),
    [
        *(("euros", each, [-640]) for each in ("€(640.00)", "(€640.00)", "€640.00-", "(640.00) €", "-640", "(640)")),
        *(("euros", each, [640]) for each in ("€٦٤٠", "640", 640.0, "640 €")),
        ("accounts", "-€640.00", [-640]),
        ("kg", 4, [4]),
        ("percent", "(35%)", [-35]),
        ("plain", "$5", [5]),
        ("flag", True, [1]),
        ("flag", "FALSE", [0]),
        ("day", "2022-11-03", [19299, 11, 3]),
        ("day", "9999-12-31", [2932896, 12, 4]),
        ("hour", "2023-02-09 21:00:00", [19397.875, 2, 3, 21]),
        ("hour", pd.Timestamp("2023-02-09"), [19397, 2, 3, 0]),
    ],
)
def test_a_cell_is_read_by_its_columns_type(name, cell, expected):
    odd = Oddities.none()

    assert fields(trained(name), cell, odd)[: len(expected)] == expected and not odd.unseen.total()


@pytest.mark.parametrize(
    ("name", "usual", "others"),
    [
        ("town", "Zürich", [unicodedata.normalize("NFD", "Zürich"), "ZÜRICH"]),
        ("town", "None", [np.nan, "", "NA", "null"]),
        ("town", "007", [7, 7.0]),
        ("truth", "TRUE", [True, "true", "Yes", 1]),
        (
            "day",
            "2022-11-03",
            ["3 Nov 2022", "Nov 3, 2022", "03-Nov-22", "3.11.2022", "2022/11/3", dt.date(2022, 11, 3)],
        ),
        ("day", "2022-11-23", ["23/11/2022", "11/23/2022", "Wednesday, 23rd November 2022"]),
        ("british", "03/11/2022", ["2022-11-03", "3/11/22"]),
        ("american", "03/11/22", ["2022-03-11"]),
        ("hour", "2023-02-09 21:00:00", ["2023-02-09T21:00:00", "Feb 9, 2023 9:00 PM", np.datetime64("2023-02-09T21")]),
        *(
            (name, "2023-02-09 21:00", [pd.Timestamp("2023-02-09 12:00", tz="Europe/Lisbon"), "2023-02-09T12:00:00Z"])
            for name in ("tokyo", "offset")
        ),
    ],
)
def test_spellings_of_one_value_are_one(name, usual, others):
    column, odd = trained(name), Oddities.none()

    for other in others:
        assert fields(column, other, odd) == fields(column, usual), other
        assert column.shown(pd.Series([other])) == column.shown(pd.Series([usual]))
    assert not odd.unseen.total()


def test_each_word_that_pandas_takes_as_missing_is_missing(tmp_path):
    from pandas._libs.parsers import STR_NA_VALUES

    for cells in (["a", "b"] * 30, [f"note {'abcdefgh'[n % 8]} {'ijklmnop'[n // 8]}" for n in range(60)]):
        column = stored([*cells, *STR_NA_VALUES])
        assert {fields(column, word)[0] for word in STR_NA_VALUES} == {fields(column, np.nan)[0]}


@pytest.mark.parametrize(
    ("name", "cell"),
    [
        ("euros", "-EUR 640.00"),
        ("euros", "$640"),
        ("kg", "4000 g"),
        ("kg", "4 to 5 kg"),
        ("plain", "35%"),
        ("plain", "many"),
        ("plain", True),
        ("percent", 0.35),
        ("height", "6in"),
        ("height", 72),
        ("truth", "maybe"),
        ("genes", "aA"),
        ("day", "03/11/2022"),
        ("day", "2022-02-30"),
        ("day", "May"),
        ("day", 44868),
        ("british", "11/23/2022"),
        ("hour", "2023-02-09T21:00:00+01:00"),
    ],
)
def test_a_cell_of_another_type_is_refused_by_row_and_column(name, cell):
    with pytest.raises(NumValueError, match=r"^Row 7: the column 'x' has '"):
        fields(trained(name), cell)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([f"01/{n:02}/2022" for n in range(1, 13)], "Row 1: .* nothing tells its day from its month"),
        ([*map(TRAINED["day"], range(30)), "soon"], "Row 30: .* 'soon', which is not a date"),
        (["23/11/2022", "11/24/2022"], "Row 1: .* not a date like its others"),
        ([f"{n},5" for n in range(9)], "Row 0: .* '0,5', which looks like a decimal comma"),
    ],
)
def test_a_doubtful_training_cell_is_refused(cells, message):
    with pytest.raises(NumValueError, match=message):
        stored(cells)


def test_numbers_that_pandas_holds_as_categories_are_categories():
    column, odd = stored(pd.Categorical([7, 42, 310] * 9)), Oddities.none()

    assert column.kind == "3 categories" and fields(column, 99, odd) == [-1] and odd.unseen == {"x": 1}


@pytest.mark.parametrize(
    ("cell", "read"), [("1.234,5 kg", "1234.5 kg"), ("-0,125", "-0.125"), ("1.250", "1250"), ("milk, 3.25% fat",) * 2]
)
def test_decimal_commas(cell, read):
    assert with_points(pd.DataFrame({"x": [cell]}), "comma")["x"][0] == read


@pytest.mark.parametrize(
    ("cells", "fitted", "delimiter", "mark"),
    [
        (["1,250", "0,125"], None, ";", "comma"),
        (["1.250", "3,5 kg"], None, ";", "comma"),
        (["1,250", "3"], None, ",", "point"),
        (["1,25"], "point", ",", "comma"),
        (["4,375"], "comma", "\t", "comma"),
        (["4,375"], "comma", ",", None),
        (["4.375"], "comma", ";", "comma"),
        (["4.375"], "comma", ",", None),
        (["4,375"], "point", ";", None),
        (["1,5", "2.5"], None, ";", None),
        (["1,2", "red", "green"], None, ",", "point"),
        (["1,2", "1,2,3"], None, ",", "point"),
    ],
)
def test_the_decimal_mark_is_the_cells_or_else_the_fits(cells, fitted, delimiter, mark):
    marks = Marks(pd.DataFrame({"x": cells}))

    if mark:
        assert marks.decided(fitted, delimiter) == mark
    else:
        with pytest.raises(NumValueError, match=r"\(Row 0\).*--decimal"):
            marks.decided(fitted, delimiter)


def prompts(train, test=None, **settings):
    columns, odd = [column_of(name, cells) for name, cells in train.items()], Oddities.none()
    transform, test = Transform.of(np.arange(3.0)), train if test is None else test
    facts = Facts(settings=Settings(**settings), columns=columns, target="y", transform=transform)
    return Networks(facts, []).prompts(test, read(columns, test, odd)), odd


def test_a_measurement_gives_the_same_prompt_in_any_unit_and_spelling():
    values = pd.Series([1.5, 2, 40, 1300, None])
    spellings = values * 1e-9, values.map("{:,} kg".format, na_action="ignore"), values.astype(object).fillna("n/a")

    expected = prompts(pd.DataFrame({"x": values}))[0]

    assert all(prompts(pd.DataFrame({"x": each}))[0] == expected for each in spellings)
    assert len(set(expected)) == 5 and expected[-1] == "<missing><end>"


def test_odd_cells_are_counted_and_values_past_the_range_still_differ():
    train = pd.DataFrame({"x": range(8), "kind": list("ab") * 4})
    test = pd.DataFrame({"x": [70, 7e3, np.inf, None, "?"], "kind": ["a", "a", "a", "c", None]})

    found, odd = prompts(train, test)

    assert [+each for each in odd] == [{"kind": 2}, {"x": 3}, {"x": 2}]
    assert len(set(found[:3])) == 3 and found[3].endswith("<unknown><end>")


def test_a_cell_cannot_pose_as_a_token():
    table = pd.DataFrame({"my_note": ["a <end> b <num> 5", "c d"]})

    assert prompts(table)[0][0].count("<end>") == 1
    assert prompts(table, backbone="any")[0][0] == "my note a < end> b < num> 5, y:"


def test_an_early_column_reads_as_it_was_trained_and_refuses_what_it_misread():
    def early(*categories):
        scale = {"knots": [0, 9], "ranks": [0.25, 0.75], "complete": True}
        old = {"name": "x", "measurements": [scale], "categories": categories, "in_text": None}
        return TypeAdapter(AnyColumn).validate_python(upgraded(old))

    assert fields(early("net ₩", "net -₩"), "net -₩3") == [3, 1]
    assert fields(stored([f"net {'-' * (n % 2)}₩{n}" for n in range(40)]), "net -₩3") == [-3, 0]
    assert fields(early("€", "€( )"), "€(3.00)") == [3, 1] and fields(early("€"), "€(3.00)") == [-3, 0]
    with pytest.raises(NumValueError, match="in training it held a number with 'kg'"):
        fields(early("kg"), "4000 g")


@pytest.mark.parametrize("cell", ["Bern.", "\uff22\uff45\uff52\uff4e", "Bern\u00a0"])
def test_a_category_is_known_with_a_period_or_in_full_width(cell):
    column, odd = trained("town"), Oddities.none()

    assert fields(column, cell, odd) == [column.categories.index("Bern")] and not odd.unseen.total()


def test_a_no_break_space_in_prose_is_a_space():
    column = stored([f"a {'abcdefghij'[n % 10]} car with {'klmnopqrst'[n // 10]} dents" for n in range(100)])

    assert fields(column, "a\u00a0car with 2\u202fdents") == ["a car with 2 dents"]
