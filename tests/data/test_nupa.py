import json
import re
from collections import Counter
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from itertools import islice
from random import Random

import pytest

from numvalue import NumValueError, find_numbers
from numvalue.data import nupa, read
from numvalue.data.nupa import notation
from numvalue.data.nupa.answers import solve
from numvalue.data.nupa.operands import draw_operands
from numvalue.data.nupa.tasks import TASKS, select_tasks

CANONICAL = {
    "Integer": r"0|[1-9]\d*",
    "int": r"0|[1-9]\d*",
    "Float": r"(0|[1-9]\d*)\.(0|\d*[1-9])",
    "Fraction": r"(0|[1-9]\d*)/[1-9]\d*",
    "ScientificNotation": r"0\.0e0|[1-9]\.(0|\d*[1-9])e(0|[1-9]\d*)",
    "none": "",
}


def task(op, kind):
    return next(each for each in TASKS.values() if each.op == op and each.a.startswith(kind))


def operands(example):
    """From a prompt, which must have our wording exactly."""
    pattern = re.escape(TASKS[example.task].prompt("@a", "@b"))
    match = re.fullmatch(pattern.replace("@a", r"(?P<a>[\d./e]+)").replace("@b", r"(?P<b>[\d./e]+)"), example.prompt)
    assert match, example.prompt
    return match["a"], match.groupdict().get("b", "")


@pytest.fixture(scope="module")
def official(reference_data):
    return read(reference_data / "nupa/official_sample.json")


@pytest.mark.reference
def test_every_official_prompt_answer_and_length_is_reproduced(official, reference_data):
    raw = json.loads((reference_data / "nupa/official_sample.json").read_text(encoding="utf-8"))
    items = [item for cells in raw.values() for cell in cells.values() for item in cell]
    assert [example.prompt + example.completion for example in official] == items

    for example in official:
        kind, (a, b) = TASKS[example.task], operands(example)
        assert f" {solve(kind, a, b)}" == example.completion, example
        assert example.length == max(notation.length(kind.a, text) for text in (a, b if kind.b == kind.a else a))


@pytest.mark.reference
def test_our_exponent_offsets_are_the_official_ones(official):
    def offsets(examples):
        for example in examples:
            if example.task in (task("add", "S").name, task("sub", "S").name):
                a, b = map(notation.parts, operands(example))
                if 5 < int(a[2]) < 93:  # not clamped
                    yield example.task, b[0], int(b[2]) - int(a[2])

    theirs = set(offsets(official))

    assert theirs
    assert theirs <= set(offsets(nupa.generate(tasks="add,sub", min_length=4, max_length=4, per_length=150)))


def test_there_are_53_names_and_41_base_tasks():
    assert len(nupa.TASK_NAMES) == len(select_tasks("all")) == 53
    assert len(select_tasks("base")) == 41
    assert len(select_tasks("add, mod_Integer_Integer_Integer")) == 5


@pytest.mark.parametrize(
    ("op", "kind", "a", "b", "answer"),
    [
        ("add", "Fl", "0.1", "0.2", "0.3"),
        ("sub", "Fl", "2.5", "2.5", "0.0"),
        ("sub", "Fr", "1/2", "1/2", "0/1"),
        ("multiply_hard", "S", "9.5e99", "2.0e99", "1.9e199"),
        ("truediv", "I", "6", "2", "3/1"),
        ("floordiv", "I", "7", "2", "3"),
        ("mod", "I", "7", "2", "1"),
        ("digit_add", "I", "95", "15", "0"),
        ("digit_min", "Fl", "29.5733", "626.049", "26.043"),
        ("get_digit", "Fl", "12.34", "2", "3"),
        ("length", "Fl", "12.34", "", "4"),
        ("count", "I", "1011", "1", "3"),
        ("to_float", "Fr", "1/80", "", "0.0125"),
        ("to_float", "S", "1.25e3", "", "1250.0"),
        ("to_scient", "I", "1200", "", "1.2e3"),
        ("to_scient", "I", "0", "", "0.0e0"),
    ],
)
def test_answers(op, kind, a, b, answer):
    assert solve(task(op, kind), a, b) == answer


@pytest.mark.parametrize(
    ("a", "figures", "official", "correct"),
    [
        ("1259", "2", "1.2e3", "1.3e3"),
        ("1204", "3", "1.20e3", "1.20e3"),
        ("3012", "2", "3.00e3", "3.0e3"),
        ("7", "2", "7.00e0", "7.0e0"),
        ("997", "2", "1.000e2", "1.0e3"),
        ("0", "2", "0.0e0", "0.0e0"),
    ],
)
def test_both_kinds_of_sig(a, figures, official, correct):
    assert [solve(task("sig", "I"), a, figures, sig) for sig in ("official", "correct")] == [
        official,
        correct,
    ]


def test_the_correct_sig_equals_decimals_rounding():
    for example in nupa.generate(tasks="sig", sig="correct", per_length=30):
        a, figures = operands(example)
        assert Decimal(example.completion) == Context(int(figures), ROUND_HALF_UP).create_decimal(a)


@pytest.mark.parametrize("name", nupa.TASK_NAMES)
def test_operands_and_answers_are_canonical_and_follow_the_tasks_rules(name):
    each, rng = TASKS[name], Random(0)
    for size in [1, 2, 3, 7, 20] * 30:
        a, b = draw_operands(each, size, rng, training=rng.random() < 0.5)
        texts = [(each.a, a), (each.b, b), *([] if each.op == "sig" else [(each.answer, solve(each, a, b))])]

        assert all(re.fullmatch(CANONICAL[kind], text) for kind, text in texts), texts
        assert notation.length(each.a, a) <= size + 1
        if each.op in ("multiply_easy", "mod_easy"):
            assert notation.length(each.a, b) <= 3
        if each.op in ("max", "min") and each.a == "Fraction":
            assert max(Fraction(a), Fraction(b)) <= 1


@pytest.mark.parametrize("kind", ["I", "Fl", "S"])
def test_hard_comparisons_share_leading_digits(kind):
    def alike(op):
        pairs = (draw_operands(task(op, kind), 7, Random(seed), training=False) for seed in range(200))
        return sum(a[:3] == b[:3] for a, b in pairs)

    assert alike("max_hard") > 60 > 10 > alike("max")


def test_no_evaluation_prompt_is_in_any_training_stream():
    short = {"tasks": "add,length,sig", "max_length": 2}  # so few prompts that chance would overlap
    streamed = {example.prompt for seed in range(2) for example in islice(nupa.stream(seed=seed, **short), 4000)}
    test, validation = (
        {example.prompt for example in nupa.generate(split=split, seed=5, **short)} for split in ("test", "validation")
    )

    assert test and validation
    assert not (streamed & test or streamed & validation or test & validation)
    assert streamed & {example.prompt for example in nupa.generate(split="train", **short)}


def test_task_weights_set_how_often_a_task_is_streamed():
    weights = {"length": 4, "length_Float_none_int": 0.5}

    drawn = Counter(each.task for each in islice(nupa.stream(tasks="length,count", task_weights=weights), 2200))

    assert [count for _, count in drawn.most_common()] == pytest.approx([1600, 400, 200], rel=0.2)
    assert drawn.most_common(1)[0][0] == "length_Integer_none_int"
    with pytest.raises(NumValueError, match="greater than 0"):
        nupa.stream(task_weights={"add": 0})


def test_generated_cells_are_full_distinct_and_seeded():
    options = {"tasks": "all", "min_length": 3, "max_length": 4, "per_length": 2}
    examples = nupa.generate(**options)

    assert set(Counter((example.task, example.length) for example in examples).values()) == {2}
    assert len({(example.task, example.prompt) for example in examples}) == 53 * 2 * 2
    assert examples == nupa.generate(**options) != nupa.generate(**options, seed=1)
    assert all(find_numbers(example.completion) for example in examples)


@pytest.mark.parametrize("name", ["items.json", "items.jsonl"])
def test_written_items_read_back_and_are_never_overwritten(tmp_path, name):
    examples = nupa.generate(tasks="to_float", max_length=3, per_length=2)

    nupa.write(examples, tmp_path / name)

    with pytest.raises(NumValueError, match="exists already"):
        nupa.write(examples[:1], tmp_path / name)
    assert read(tmp_path / name) == examples


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tasks": "ad"}, "Did you mean 'add'"),
        ({"tasks": "add_Float_Float_Flot"}, "Did you mean 'add_Float_Float_Float'"),
        ({"tasks": []}, "empty"),
        ({"min_length": 5, "max_length": 2}, "5 to 2"),
        ({"split": "dev"}, "train, validation, test"),
        ({"sig": "right"}, "'official' or 'correct'"),
        ({"per_length": 0}, "at least 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(NumValueError, match=message):
        nupa.generate(**options)
