"""Lengths beyond those trained on: their items, their scores, and exact match by length."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.data import Example, nupa
from numvalue.data.nupa.notation import FLOAT, INTEGER
from numvalue.data.nupa.tasks import select_tasks
from numvalue.errors import NumValueError
from numvalue.eval import report
from numvalue.eval.runner import answer
from numvalue.inference.complete import Questions

logger = logging.getLogger(__name__)

#: The 14 tasks whose answer follows the operands place by place.
ALIGNED = frozenset(
    task.name for task in select_tasks("add,sub,max,min,digit_max,digit_min,digit_add") if task.a in (INTEGER, FLOAT)
)
_FULL_BATCH = 25  # past this length a batch has fewer rows, so that its memory stays within bounds


def items_at(
    length: int, tasks: str | Sequence[str], *, always: frozenset[str] = frozenset(), **options: Any
) -> list[Example]:
    """Items of the tasks whose official lengths go this far, or that are in `always`. `options` are `generate`'s."""
    names = [task.name for task in select_tasks(tasks) if task.name in always or report.bucket(task.name, length)]
    return nupa.generate(tasks=names, min_length=length, max_length=length, **options) if names else []


def score_longer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, items: Mapping[int, list[Example]], batch_size: int
) -> dict[str, Any]:
    """The results' field `longer`. A length past a limit of the model is left out. Every process makes this call."""
    logger.info("Answering longer prompts, of length %s.", ", ".join(map(str, items)))
    predictions, fallback_count, left_out = [], 0, {}
    for length, examples in items.items():
        size = math.ceil(batch_size / math.ceil(length / _FULL_BATCH))
        try:
            questions = Questions.of(examples, tokenizer, model.config)
            # Little room, or a model that never stops would take minutes.
            results = answer(model, tokenizer, questions, batch_size=size, progress=True, sharded=True, room=1)
        except NumValueError as error:
            left_out[str(length)] = str(error)
            continue
        predictions += results["predictions"]
        fallback_count += results["fallback_count"]
    if left_out:
        logger.warning("Not scored at length %s. %s", ", ".join(left_out), next(iter(left_out.values())))
    if not predictions:
        return {"items": 0, "left_out": left_out, "predictions": []}
    aligned = [each for each in predictions if each["task"] in ALIGNED]
    return {
        **report.summarize(predictions, fallback_count=fallback_count),
        "aligned_by_length": report.summarize(aligned)["by_length"] if aligned else {},
        "left_out": left_out,
    }


def curves(results: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """A run's `exact_match` by length, over all its tasks and over the aligned ones, by label.

    `tasks` counts those that have items of that length, and `whole` says whether none is missing.
    """
    records = results["predictions"] + results.get("longer", {}).get("predictions", [])
    frame = pd.DataFrame(records, columns=["task", "length", "exact_match"]).fillna({"task": ""})
    aligned = frame[frame["task"].isin(ALIGNED)]
    groups = {"all tasks": frame} | ({"aligned tasks": aligned} if 0 < len(aligned) < len(frame) else {})
    found = {}
    for label, items in groups.items():
        count = items["task"].nunique()
        curve = items.groupby("length").agg(exact_match=("exact_match", "mean"), tasks=("task", "nunique"))
        found[f"{label} ({count})"] = curve.assign(whole=curve["tasks"] == count)
    return found


def table(results: dict[str, Any]) -> Table:
    """A row for each length, with the longer ones marked."""
    found, longer = curves(results), results["longer"].get("by_length", {})
    grid = Table(title="Exact match by length", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 2))
    grid.add_column("length", justify="right")
    for label in found:
        grid.add_column(label)

    def cell(curve: pd.DataFrame, length: int) -> str:
        if length not in curve.index:
            return ""
        row = curve.to_dict("index")[length]
        return f"{row['exact_match']:.3f}" + ("" if row["whole"] else f" (only {row['tasks']})")

    for length in next(iter(found.values())).index:
        name = f"longer: {length}" if str(length) in longer else str(length)
        grid.add_row(name, *(cell(curve, length) for curve in found.values()))
    return grid
