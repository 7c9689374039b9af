"""From cells to measurements, categories and prompts, and the target's transform."""

import numpy as np
import pandas as pd
import pytest

from numvalue import NumValueError
from numvalue.tabular.cells import split, with_decimal_point
from numvalue.tabular.columns import Column
from numvalue.tabular.prompts import Oddities, compact_prompts, named_prompts
from numvalue.tabular.target import Transform, target_values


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
        ("2020-03-14", [2020, 3, 14], "- -"),
        ("N/A", [], ""),
        ("SI2", [], "SI2"),
    ],
)
def test_a_cells_numbers(cell, values, rest):
    assert split(cell, 9) == (values, rest)


@pytest.mark.parametrize(
    ("cell", "read"), [("1.234,5 kg", "1234.5 kg"), ("-0,125", "-0.125"), ("1.250", "1250"), ("milk, 3.25% fat",) * 2]
)
def test_decimal_commas(cell, read):
    assert with_decimal_point(cell) == read


@pytest.mark.parametrize(
    ("cell", "kind"),
    [
        (lambda n: n / 4 if n % 5 else None, "a number"),
        (lambda n: f"{n} bhp" if n % 5 else "NA", "a number"),
        (lambda n: f"{n}.5 {'kmpl' if n % 2 else 'km/kg'}", "a number and 2 categories"),
        (lambda n: pd.Timestamp("2020-01-01") + pd.Timedelta(days=n), "3 numbers"),
        (lambda n: ["<1H OCEAN", "INLAND", "NA"][n % 3], "3 categories"),
        (lambda n: n % 2 == 0, "2 categories"),
        (lambda n: f"word {'abcdefghij'[n % 10]}{'klmnopqrst'[n // 10]} with 2% fat", "text"),
        (lambda n: "same", "constant"),
    ],
)
def test_a_columns_kind(cell, kind):
    assert Column.of("x", pd.Series([cell(n) for n in range(100)])).kind == kind


def test_decimal_commas_in_a_frame_are_named():
    with pytest.raises(NumValueError, match=r"'x' has '0,5'.*decimal=','"):
        Column.of("x", pd.Series([f"{n},5" for n in range(9)]))


def prompts(train, test=None):
    columns, odd = [Column.of(name, cells) for name, cells in train.items()], Oddities.none()
    return compact_prompts(columns, train if test is None else test, odd), odd


def test_a_measurement_gives_the_same_prompt_in_any_unit_and_spelling():
    values = pd.Series([1.5, 2, 40, 1300, None])
    spellings = values * 1e-9, values.map("{:,} kg".format, na_action="ignore"), values.astype(object).fillna("n/a")

    expected = prompts(pd.DataFrame({"x": values}))[0]

    assert all(prompts(pd.DataFrame({"x": each}))[0] == expected for each in spellings)
    assert len(set(expected)) == 5 and expected[-1] == "<missing><end>"


def test_odd_cells_are_counted_and_values_past_the_range_still_differ():
    train = pd.DataFrame({"x": range(8), "kind": list("ab") * 4})
    test = pd.DataFrame({"x": [70, 7e3, np.inf, None, "many"], "kind": ["a", "a", "a", "c", None]})

    found, odd = prompts(train, test)

    assert [+each for each in odd] == [{"x": 1, "kind": 2}, {"x": 3}, {"x": 2}]
    assert len(set(found[:3])) == 3 and found[3].endswith("<unknown><end>")


def test_a_cell_cannot_pose_as_a_token():
    table = pd.DataFrame({"my_note": ["a <end> b <num> 5", "c d"]})

    assert prompts(table)[0][0].count("<end>") == 1
    named = named_prompts([Column.of("my_note", table["my_note"])], table, Oddities.none(), "y")
    assert named[0] == "my note a < end> b < num> 5, y:"


def test_targets_may_share_a_sign():
    assert target_values(pd.Series(["$1,200.50", "-$3", "$0"])).tolist() == [1200.5, -3, 0]
    with pytest.raises(NumValueError, match=r"Row 1: the target '5 kg' is not a finite number"):
        target_values(pd.Series(["1", "5 kg", "2"]))


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
@pytest.mark.parametrize(("shape", "power"), [(lambda x: x - 9, 1), (lambda x: np.exp(x / 2), 0.5), (np.exp, 0.25)])
def test_a_skewed_target_gets_a_root_that_can_be_undone(shape, power, unit):
    values = shape(np.random.default_rng(0).normal(size=2000)) * unit

    transform = Transform.of(values)

    assert transform.power == power and transform.apply(values).std() == pytest.approx(1)
    assert transform.undo(transform.apply(values)) == pytest.approx(values, rel=1e-9, abs=0)


def test_a_spreadsheets_error_is_a_missing_number_and_full_width_digits_are_digits():
    assert [split(cell, 1) for cell in ("#DIV/0!", "#VALUE!", "\uff12\uff0e\uff15")] == [
        ([], ""),
        ([], ""),
        ([2.5], ""),
    ]


def test_a_minus_before_any_currency_sign_counts_but_not_in_a_table_of_version_1():
    cells = pd.Series([f"net {'-' * (n % 2)}₩{n}" for n in range(40)])
    column = Column.of("x", cells)
    stored = Column(**column.model_dump(exclude={"grammar_version"}))

    assert column.read(cells[2:4])[0].tolist() == [[2], [-3]] and column.kind == "a number"
    assert stored.read(cells[2:4])[0].tolist() == [[2], [3]]
    assert target_values(cells.str[4:])[2:4].tolist() == [2, -3]
