"""The examples that an evaluation scores."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from random import Random

from numvalue.data import Example, read
from numvalue.data.commas import warn_of_examples
from numvalue.data.nupa.tasks import TASKS, select_tasks
from numvalue.errors import NumValueError, shorten
from numvalue.numerals import find_numbers

_OFFICIAL_SEED = 20222943


def examples_of(data: Iterable[Example] | str | os.PathLike[str]) -> list[Example]:
    if isinstance(data, str | os.PathLike):
        return read(data)
    remedy = "Pass a file's path, or a list such as [numvalue.data.Example('1 + 1 =', ' 2')]."
    if not isinstance(data, Iterable):
        raise NumValueError(f"data is of type {type(data).__name__}. {remedy}")
    examples = list(data)
    for index, example in enumerate(examples):
        if not isinstance(example, Example):
            raise NumValueError(f"data[{index}] is of type {type(example).__name__}, not an Example. {remedy}")
    warn_of_examples(examples)
    return examples


def length_of(example: Example) -> int:
    """The example's own length, or else the most digits in one number of its prompt."""
    if example.length is not None:
        return example.length
    return max((sum(map(str.isdigit, number.text)) for number in find_numbers(example.prompt)), default=0)


def select(
    examples: list[Example], tasks: str | Sequence[str] | None, low: int | None, high: int | None, sample: int | None
) -> list[Example]:
    """Those of `tasks` with a length from `low` to `high`, and at most `sample` of each task and length."""
    if not examples:
        raise NumValueError("There are no examples to score. Pass at least one.")
    if sample is not None and sample < 1:
        raise NumValueError(f"per_length is {sample}. Ask for at least 1.")
    chosen = examples if tasks is None else _of_tasks(examples, tasks)
    if low is not None or high is not None:
        chosen = _of_lengths(chosen, low, high)
    if sample is not None:
        cells = defaultdict(list)
        for example in chosen:
            cells[example.task, length_of(example)].append(example)
        rng = Random(_OFFICIAL_SEED)
        chosen = [each for cell in cells.values() for each in rng.sample(cell, min(sample, len(cell)))]
    return chosen


def sample_in_order(examples: list[Example], count: int | None) -> list[Example]:
    """Always the same ones. The first `count` would often be of one task."""
    if count is None or count >= len(examples):
        return examples
    return [examples[at] for at in sorted(Random(_OFFICIAL_SEED).sample(range(len(examples)), count))]


def _of_tasks(examples: list[Example], tasks: str | Sequence[str]) -> list[Example]:
    present = {example.task for example in examples if example.task is not None}
    asked = tasks.split(",") if isinstance(tasks, str) else tasks
    nupa = [name for name in asked if name not in present - set(TASKS)] if present & set(TASKS) else []
    names = {*asked, *(task.name for task in (select_tasks(nupa) if nupa else []))}
    if chosen := [example for example in examples if example.task in names]:
        return chosen
    some = ", ".join(shorten(task, 80) for task in sorted(present)[:3])
    remedy = f"Name one of theirs, such as {some}." if present else "They name no task, so leave out --tasks."
    raise NumValueError(f"None of the {len(examples)} examples has the task {', '.join(asked)}. {remedy}")


def _of_lengths(examples: list[Example], low: int | None, high: int | None) -> list[Example]:
    lengths = list(map(length_of, examples))
    within = [(low is None or length >= low) and (high is None or length <= high) for length in lengths]
    if chosen := list(compress(examples, within)):
        return chosen
    asked = f"{low} or more" if high is None else f"{high} or less" if low is None else f"{low} to {high}"
    raise NumValueError(
        f"None of the {len(examples)} examples has a length of {asked}: theirs are {min(lengths)} to {max(lengths)}. "
        "Widen --min-length and --max-length, or name other items with --data. "
        "`numvalue data nupa` writes NUPA items of any length."
    )
