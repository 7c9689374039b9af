"""The target, rows of totals, held-out rows, and a blend's weights."""

import numpy as np
import pandas as pd
import pytest

from numvalue import NumValueError
from numvalue.tabular.ensemble import blend_weights
from numvalue.tabular.fitting import default_steps
from numvalue.tabular.splits import Split, shuffled_groups
from numvalue.tabular.target import Transform, check_outliers, target_values
from numvalue.tabular.totals import are_totals

RNG = np.random.default_rng


def test_targets_may_share_a_sign():
    assert target_values(pd.Series(["$1,200.50", "-$3", "$0", "$(4.00)"])).tolist() == [1200.5, -3, 0, -4]
    with pytest.raises(NumValueError, match=r"Row 1: the target '5 kg' is not a finite number"):
        target_values(pd.Series(["1", "5 kg", "2"]))


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
@pytest.mark.parametrize(("shape", "power"), [(lambda x: x - 9, 1), (lambda x: np.exp(x / 2), 0.5), (np.exp, 0.25)])
def test_a_skewed_target_gets_a_root_that_can_be_undone(shape, power, unit):
    values = shape(RNG(0).normal(size=2000)) * unit

    transform = Transform.of(values)

    assert transform.power == power and transform.apply(values).std() == pytest.approx(1)
    assert transform.undo(transform.apply(values)) == pytest.approx(values, rel=1e-9, abs=0)


@pytest.mark.parametrize(("seen", "bounded"), [([0, 5], [0, 3]), ([-5, 0], [-3, 0]), ([-1, 5], [-3, 3])])
def test_a_prediction_takes_no_sign_that_training_lacked(seen, bounded):
    assert Transform.of(np.array(seen, float)).bounded(np.array([-3, 3])).tolist() == bounded


def test_a_target_far_from_all_others_is_named(caplog):
    def check(values):
        check_outliers(np.array(values), pd.Series(values))

    usual = np.linspace(100, 120, 300).tolist()
    check(np.exp(2 * RNG(0).normal(size=2000)))
    check([0] * 300 + [5])
    assert not caplog.text
    check([-9999, -9999, *usual])
    assert "Row 0: the target -9999 is one of 2" in caplog.text
    for far in (-1e15, 1e15):
        with pytest.raises(NumValueError, match=r"Row 300: the target -?1e\+15 .* between 100 and 120"):
            check([*usual, far])


SHOPS = [[f"shop {'abcdefghijklmnopqrstuvwx'[n]}", str(n % 5 + 10), f"${100 + n}"] for n in range(24)]
STAFF, SALES = "286", "$2,676"


@pytest.mark.parametrize(
    ("rows", "totals"),
    [
        ([*SHOPS, ["TOTAL", STAFF, SALES]], [24]),
        ([*SHOPS, ["Company", STAFF, SALES]], [24]),
        ([*SHOPS, ["", "", SALES]], [24]),
        ([*SHOPS, ["Company", STAFF, ""]], [24]),
        ([["All", STAFF, SALES], *SHOPS], [0]),
        (
            [*SHOPS[:2], ["North total", "21", "201"], *SHOPS[2:], ["Subtotal", "", "2475"], ["Total", "", SALES]],
            [2, 25, 26],
        ),
        ([*SHOPS, ["Total", "12", "$130"]], []),
        ([*SHOPS, ["Large", "250", "$2,500"]], []),
        ([["a", "1", str(each)] for each in [1, -1, 1, 1, -1, 1, -1, 1]], []),
    ],
)
def test_a_row_of_totals_is_known_by_its_sums(rows, totals, caplog):
    table = pd.DataFrame(rows)

    assert np.flatnonzero(are_totals(table[[0, 1]], table[2])).tolist() == totals
    assert ("are left out" in caplog.text) == bool(totals)


@pytest.mark.parametrize("spread", [np.repeat, np.tile])
def test_copies_stay_on_one_side_and_nothing_learns_from_the_calibration_rows(spread):
    kinds = spread(np.arange(100), 4)

    split = Split.of(shuffled_groups([kinds], kinds * 2.0, 0), 4)

    assert len(set(kinds[split.calibration])) == 19 and len(split.calibration) == 76
    for rest, held in split.folds + split.tenths:
        assert sorted([*rest, *held, *split.calibration]) == list(range(400)) and len(held)
        assert not set(kinds[rest]) & set(kinds[held]) and not set(kinds[[*rest, *held]]) & set(
            kinds[split.calibration]
        )


@pytest.mark.parametrize("kinds", [3, 30])
def test_a_few_kinds_of_row_are_all_learned(kinds):
    rows = np.arange(600) % kinds

    split = Split.of(shuffled_groups([rows], RNG(0).normal(size=600), 0), 1)

    assert len(set(rows[split.folds[0][0]])) == kinds


def test_the_weights_follow_the_errors():
    true, (first, second, third) = np.zeros(3000), RNG(0).normal(size=(3, 3000))

    weights = blend_weights({"good": first, "worse": 2 * second, "useless": first + 30 * third}, true)

    assert weights == pytest.approx({"good": 0.8, "worse": 0.2, "useless": 0}, abs=0.03) and weights["useless"] == 0


def test_long_rows_get_fewer_steps():
    assert [default_steps(4000, tokens, pretrained=False) for tokens in (10, 25, 124)] == [933, 933, 233]
