import json

import pytest

from numvalue.data import Example
from numvalue.eval.metrics import score

NAMES = {
    "I": "add_Integer_Integer_Integer",
    "F": "add_Float_Float_Float",
    "Q": "add_Fraction_Fraction_Fraction",
    "S": "to_scient_Integer_none_ScientificNotation",
}


@pytest.mark.reference
def test_every_official_score_is_reproduced(reference_data):
    lines = (reference_data / "nupa/metric_cases.jsonl").read_text(encoding="utf-8").split("\n")
    cases = [json.loads(line) for line in lines if line.strip()]

    assert cases
    for case in cases:
        _, scores = score(Example("question =", case["answer"], task=case["task"]), f" {case['prediction']}")
        assert scores._asdict() == pytest.approx({name: case[name] for name in scores._fields}), case


@pytest.mark.parametrize(
    ("kind", "written", "answer", "prediction", "scores"),
    [
        ("I", " 123 and 4 = 5", "123", "123", (1, 1, 0)),
        ("I", "123", "123", "", (0, 0, 3)),
        ("I", " 9123", "123", "9123", (0, 1, 1)),
        ("I", " 1,234", "1234", "1", (0, 0, 3)),
        ("I", " -5", "5", "", (0, 0, 1)),
        ("F", " 2.50", "2.5", "2.50", (0, 1, 1)),
        ("F", " 1.23", "12.3", "1.23", (0, 0, 0)),
        ("Q", " 12/4", "2/14", "12/4", (0, 2 / 3, 0)),
        ("S", " 1.5E-3", "1.5e3", "1.5e3", (1, 1, 0)),
    ],
)
def test_nupa_scores(kind, written, answer, prediction, scores):
    assert score(Example("q =", f" {answer}", task=NAMES[kind]), written) == (prediction, scores)


@pytest.mark.parametrize(
    ("written", "answer", "scores"),
    [
        (" 1.50\n", "1.50", (1, 1, 0)),
        ("1.5", "1.50", (0, 2 / 3, 1)),
        ("7", "007", (0, 1 / 3, 2)),
        ("5", "-5", (0, 1, 0)),
        ("x is 12, y is .5e3", "x is 13, y is .5e3", (0, 3 / 4, 0)),
        ("yes", "yes", (1, 1, 0)),
        ("no 1", "yes", (0, 0, 1)),
    ],
)
def test_other_data_must_match_in_full_with_signs_and_spelling(written, answer, scores):
    assert score(Example("q", answer), written)[1] == scores
