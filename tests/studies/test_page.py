"""The figures on a study's page."""

from pathlib import Path

import pytest
from matplotlib.font_manager import fontManager
from scipy import stats

from numvalue.eval.plots import drawing
from numvalue.studies.page import paired, write_page
from numvalue.studies.results import Result, Scores, mape
from numvalue.studies.study import Study


def result(right, prompt="p"):
    same = {"prompt": prompt, "completion": "1", "prediction": "1", "task": None, "length": 1, "dlength": 0}
    test = Scores.of([{**same, "exact_match": int(each), "digit_match": 1.0} for each in right])
    return Result(settings={}, versions={}, steps=9, seconds=90, core_seconds=None, curve={}, test=test, longer=None)


@pytest.fixture
def page(tmp_path):
    def write(base, other):
        study = Study(recipe="nupa-study", methods={"base": {}, "other": {}}, seeds=list(base))
        return write_page(study, {"base": base, "other": other}, tmp_path, "page")

    return write


def test_the_interval_is_that_of_a_paired_t_test():
    ours, theirs = [0.61, 0.52, 0.58], [0.55, 0.51, 0.49]

    _, *interval = paired([a - b for a, b in zip(ours, theirs, strict=True)])

    assert interval == pytest.approx(list(stats.ttest_rel(ours, theirs).confidence_interval()))


def test_runs_are_paired_by_seed(page):
    text = page({1: result("0000"), 2: result("1100"), 3: result("1000")}, {2: result("1110"), 1: result("1000")})

    assert "| base | 3 | 0.250 ± 0.250 |" in text
    assert "| +0.250 (no interval) |" in text and "| 4 | 9 | 1.5 | n/a |" in text
    assert "Not yet run: other (seed 3)." in text and "†" not in text


def test_one_seed_is_paired_by_item_and_marked(page):
    text = page({1: result("0011")}, {1: result("1111")})

    assert "+0.500 (-0.419 to +1.419) †" in text and "† One seed." in text


def test_runs_that_get_nothing_right_have_no_interval(page):
    assert "+0.000 (no interval) †" in page({1: result("0000")}, {1: result("0000")})


@pytest.mark.filterwarnings("error")
def test_a_label_that_no_font_has_is_drawn_as_code_points(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(
        "matplotlib.font_manager.fontManager.ttflist", [f for f in fontManager.ttflist if f.name == "DejaVu Sans"]
    )

    with drawing(tmp_path / "a.png") as axes:
        axes.set_yticks([0, 1], ["加法", "é"])

    assert [label.get_text() for label in axes.get_yticklabels()] == [r"\u52a0\u6cd5", "é"]
    assert "No installed font has" in caplog.text


def test_scores_on_other_items_are_not_paired(page):
    assert "other items" in page({1: result("01")}, {1: result("11", prompt="q")})


@pytest.mark.parametrize(
    ("pairs", "expected"),
    [
        ([(" 200", "150"), (" 1/2", "3/4")], 37.5),
        ([(" 2", ""), (" 2", "1/0"), (" 0", "5")], 100),
        ([(" 1.5e400", "3e400")], 100),
        ([(" 1", "1e999999999")], None),
        ([(" 1", "1"), (" yes", "yes")], None),
    ],
)
def test_mape(pairs, expected):
    assert mape([{"completion": true, "prediction": written} for true, written in pairs]) == expected


def test_no_published_page_has_an_interval_without_width():
    pages = list(Path(__file__).parents[2].glob("results/*/*.md"))

    assert pages and not [page for page in pages if "(+0.000 to +0.000)" in page.read_text(encoding="utf-8")]
