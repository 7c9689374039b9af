import re
from collections import Counter
from decimal import Decimal
from hashlib import sha256
from itertools import groupby, islice

import pytest

from numvalue import NumValueError
from numvalue.data import nupa
from numvalue.data.nupa.generator import split_of
from numvalue.data.nupa.hard import KINDS

SUMS = "add_Integer_Integer_Integer,sub_Integer_Integer_Integer"


def operands(example):
    return re.findall(r"[0-9]+(?:\.[0-9]+)?", example.prompt)[-2:]


def chains(example):
    """Each run of places that pass a carry or a borrow on: its length, and whether one comes in."""
    a, b = operands(example)
    adds, width, found, place = example.task.startswith("add"), max(len(a), len(b)), [], 0
    columns = list(zip(map(int, a.zfill(width)), map(int, b.zfill(width)), strict=True))[::-1]
    for passes, run in groupby(x + y == 9 if adds else x == y for x, y in columns):
        count, x, y = len(list(run)), int(a) % 10**place, int(b) % 10**place
        found += [(count, x + y >= 10**place if adds else x < y)] * passes
        place += count
    return found


@pytest.fixture(scope="module")
def cases():
    return nupa.hard_cases(length=20, per_kind=24)


@pytest.mark.parametrize("lengths", [range(3, 7), range(7, 10), range(10, 16)], ids=str)
def test_chains_come_in_each_length_with_and_without_a_carry(cases, lengths):
    items = cases[f"chains of {lengths[0]} to {lengths[-1]}"]

    met = {(each.task[:3], *chain) for each in items for chain in chains(each)}

    assert met >= {(op, length, carry) for op in ("add", "sub") for length in lengths for carry in (False, True)}


def test_each_kind_is_what_its_name_says(cases):
    def pairs(kind):
        return [
            (*map(Decimal, operands(each)), each.completion.strip()) for each in cases[kind] if "Float" not in each.task
        ]

    assert list(cases) == list(KINDS) and {len(items) for items in cases.values()} == {24}
    assert all(len(answer) == 21 for *_, answer in pairs("sums that grow"))
    assert {len(answer.lstrip("0")) for *_, answer in pairs("differences that cancel")} == {0, 1, 2, 3}
    assert all(
        sum(map(str.__ne__, str(a), str(b))) == 1 > abs(a - b) / 1000 for a, b, _ in pairs("one late digit differs")
    )
    assert all(min(a, b) < 100 for a, b, _ in pairs("unequal lengths"))
    assert all(min(a, b) < 1000 for a, b, _ in pairs("one-sided chains"))
    assert Counter(max(chains(each))[1] for each in cases["one-sided chains"])[True] in range(10, 15)
    assert all(sum(map(str(max(a, b)).count, "09")) > 9 for a, b, _ in pairs("runs of 0 and 9"))


def test_hard_cases_are_seeded_test_items_with_right_answers(cases):
    items = [each for own in cases.values() for each in own]

    assert cases == nupa.hard_cases(length=20, per_kind=24) != nupa.hard_cases(length=20, per_kind=24, seed=1)
    assert {(split_of(each.prompt), each.length) for each in items} == {("test", 20)}
    assert len({each.task for each in items}) == 14
    for each in items:
        a, b = map(Decimal, operands(each))
        if (true := {"add": a + b, "sub": a - b, "max": max(a, b)}.get(each.task[:3])) is not None:
            assert Decimal(each.completion) == true


def test_a_kind_is_left_out_where_it_does_not_fit():
    assert [kind for kind in nupa.hard_cases(length=7, per_kind=1) if "chains of" in kind] == list(KINDS)[:2]
    assert nupa.hard_cases(length=7, tasks="mod") == {}


@pytest.mark.parametrize("tasks", [SUMS, "base"])
def test_hard_rows_stay_within_the_training_split_and_lengths(tasks):
    rows = list(islice(nupa.stream(tasks=tasks, min_length=2, max_length=6, hard_share=0.9), 1000))

    assert {split_of(each.prompt) for each in rows} == {"train"} and {each.length for each in rows} == set(range(2, 7))


def test_the_share_brings_long_chains_and_none_leaves_the_stream_as_it_was():
    def rows(**options):
        return list(islice(nupa.stream(tasks=SUMS, **options), 1000))

    usual, mixed = (sum(any(n > 2 for n, _ in chains(each)) for each in rows(hard_share=at)) for at in (0, 0.5))

    assert usual < 10 and mixed > 60
    assert sha256("".join(each.prompt for each in rows()).encode()).hexdigest()[:12] == "cbdc6625ef9d"
    with pytest.raises(NumValueError, match="hard_share is 1"):
        nupa.stream(hard_share=1)


@pytest.mark.parametrize("lengths", [(1, 7), (5, 7), (7, 7)])
def test_hard_rows_keep_the_mix_of_tasks(lengths):
    tasks, (low, high) = "add_Float_Float_Float,add_Integer_Integer_Integer", lengths

    rows = list(islice(nupa.stream(tasks=tasks, min_length=low, max_length=high, hard_share=0.9), 600))

    assert 260 < sum("Float" in row.task for row in rows) < 340


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (nupa.hard_cases, {"length": 2.5}, "length is 2.5"),
        (nupa.hard_cases, {"length": 0}, "length is 0"),
        (nupa.hard_cases, {"length": 7, "per_kind": "3"}, "per_kind is '3'"),
        (nupa.generate, {"per_length": 2.5}, "per_length is 2.5"),
        (nupa.stream, {"max_length": 7.0}, "Give whole numbers"),
    ],
)
def test_a_length_or_count_must_be_a_whole_number(function, options, message):
    with pytest.raises(NumValueError, match=message):
        function(**options)
