"""NUPA items, in splits that can never overlap.

A hash of the prompt decides its split. So no test or validation prompt occurs in any training stream,
whatever the seeds and sizes are.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import accumulate, chain, product
from numbers import Integral
from random import Random
from typing import Literal, get_args

from numvalue.data.example import Example
from numvalue.data.nupa import notation
from numvalue.data.nupa.answers import Sig, solve
from numvalue.data.nupa.hard import KINDS, Kind, training_operands
from numvalue.data.nupa.operands import draw_operands
from numvalue.data.nupa.tasks import ALIGNED, Task, select_tasks
from numvalue.errors import NumValueError

Split = Literal["train", "validation", "test"]

MAX_LENGTH = 200
_PATIENCE = 1000  # draws in a row without a new item, after which a length counts as exhausted


def split_of(prompt: str) -> Split:
    """Of all prompts, 10% are for testing and 5% for validation."""
    slot = int.from_bytes(blake2b(prompt.encode(), digest_size=8).digest()) % 20
    return "test" if slot < 2 else "validation" if slot == 2 else "train"


def generate(
    *,
    tasks: str | Sequence[str] = "base",
    min_length: int = 1,
    max_length: int = 7,
    per_length: int = 10,
    split: Split = "test",
    seed: int = 0,
    sig: Sig = "official",
) -> list[Example]:
    """`per_length` distinct items for each task and length, or as many as the split has where that is fewer."""
    return list(chain.from_iterable(cells(tasks, min_length, max_length, per_length, split, seed, sig)))


def cells(
    tasks: str | Sequence[str], min_length: int, max_length: int, per_length: int, split: Split, seed: int, sig: Sig
) -> Iterator[list[Example]]:
    """The items of `generate`, drawn one task and length at a time. The options are checked at once."""
    _check_options(min_length, max_length, sig)
    _check_sample(split, "per_length", per_length)

    def cell(task: Task, size: int) -> list[Example]:
        rng = Random(f"{seed} {split} {task.name} {size}")
        found: dict[str, Example] = {}
        misses = 0
        while len(found) < per_length and misses < _PATIENCE:
            example = _item(task, *draw_operands(task, size, rng, training=split == "train"), split, sig)
            misses += 1
            if example and example.length == size and example.prompt not in found:
                found[example.prompt], misses = example, 0
        return list(found.values())

    return (cell(task, size) for task, size in product(select_tasks(tasks), range(min_length, max_length + 1)))


def hard_cases(
    *, length: int, tasks: str | Sequence[str] = "base", per_kind: int = 24, split: Split = "test", seed: int = 0
) -> dict[str, list[Example]]:
    """By kind, `per_kind` distinct items whose longer operand has `length` digits, from the aligned `tasks`.

    A kind has fewer, or is left out, where the length is too short for it.
    """
    if not (isinstance(length, Integral) and 1 <= length <= MAX_LENGTH):
        raise NumValueError(f"length is {length!r}. Give a whole number from 1 to {MAX_LENGTH}.")
    _check_sample(split, "per_kind", per_kind)

    def cell(name: str, kind: Kind) -> list[Example]:
        rng, found = Random(f"{seed} {split} {name} {length}"), dict[str, Example]()
        own = [task for task in select_tasks(tasks) if kind.suits(task) and task.a in kind.tested_on]
        for index in range(per_kind if own else 0):
            turn, task = index // len(own), own[index % len(own)]
            for _ in range(_PATIENCE // 4):
                pair = kind.operands(task, length, rng, turn)
                if pair and (example := _item(task, *pair, split)) and example.prompt not in found:
                    found[example.prompt] = replace(example, length=length)
                    break
        return list(found.values())

    return {name: items for name, kind in KINDS.items() if (items := cell(name, kind))}


def stream(
    *,
    tasks: str | Sequence[str] = "base",
    min_length: int = 1,
    max_length: int = 7,
    task_weights: Mapping[str, float] | None = None,
    hard_share: float = 0.0,
    seed: int | str = 0,
    sig: Sig = "official",
) -> Iterator[Example]:
    """Training items without end, with nominal lengths drawn evenly. Short items recur.

    `task_weights` says how often an operation or a task is drawn, against 1 for the others. Of two entries
    that cover a task, the later holds. `hard_share` of the aligned tasks' items are drawn as `hard_cases` are.
    """
    _check_options(min_length, max_length, sig)
    if not 0 <= hard_share < 1:
        raise NumValueError(f"hard_share is {hard_share}. Give a share from 0 to below 1, such as 0.4.")
    chosen, rng = select_tasks(tasks), Random(f"{seed} stream")
    weights = {}
    for name, weight in (task_weights or {}).items():
        if not 0 < weight < math.inf:
            raise NumValueError(f"The weight of {name} is {weight}. Make it greater than 0, or leave the task out.")
        weights.update(dict.fromkeys(select_tasks(name), weight))
    cumulative = list(accumulate(weights.get(task, 1.0) for task in chosen))

    def items() -> Iterator[Example]:
        while True:
            (task,) = rng.choices(chosen, cum_weights=cumulative)
            size = rng.randint(min_length, max_length)
            if hard_share and task.name in ALIGNED and rng.random() < hard_share:
                pair = training_operands(task, size, min_length, rng)
            else:
                pair = draw_operands(task, size, rng, training=True)
            example = _item(task, *pair, "train", sig)
            if example and min_length <= (example.length or 0) <= max_length:
                yield example

    return items()


def _check_options(min_length: int, max_length: int, sig: str) -> None:
    if not all(isinstance(each, Integral) for each in (min_length, max_length)):
        raise NumValueError(f"The lengths are {min_length!r} to {max_length!r}. Give whole numbers, such as 1 and 7.")
    if not 1 <= min_length <= max_length <= MAX_LENGTH:
        raise NumValueError(
            f"The lengths are {min_length} to {max_length}. Keep 1 <= min_length <= max_length <= {MAX_LENGTH}."
        )
    if sig not in get_args(Sig):
        raise NumValueError(f"sig is {sig!r}. Choose 'official' or 'correct'.")


def _check_sample(split: str, name: str, count: int) -> None:
    if split not in get_args(Split):
        raise NumValueError(f"split is {split!r}. Choose from: {', '.join(get_args(Split))}.")
    if not (isinstance(count, Integral) and count >= 1):
        raise NumValueError(f"{name} is {count!r}. Ask for at least 1, as a whole number.")


def _item(task: Task, a: str, b: str, split: Split, sig: Sig = "official") -> Example | None:
    """None if it belongs to another split."""
    prompt = task.prompt(a, b)
    if split_of(prompt) != split:
        return None
    length = notation.length(task.a, a)
    if task.b == task.a:
        length = max(length, notation.length(task.a, b))
    return Example(prompt, f" {solve(task, a, b, sig)}", task=task.name, length=length)
