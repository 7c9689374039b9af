"""Exact match by length, and the items and scores of lengths beyond those trained on."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.data import Example, nupa
from numvalue.data.nupa.tasks import ALIGNED, select_tasks
from numvalue.errors import NumValueError
from numvalue.eval import report
from numvalue.eval.runner import answer
from numvalue.inference.complete import Questions

logger = logging.getLogger(__name__)

_FULL_BATCH = 25  # past this length a batch has fewer rows, so that its memory stays within bounds


def items_at(
    length: int, tasks: str | Sequence[str], *, always: frozenset[str] = frozenset(), **options: Any
) -> list[Example]:
    """Items of the tasks whose official lengths go this far, or that are in `always`. `options` are `generate`'s."""
    names = [task.name for task in select_tasks(tasks) if task.name in always or report.bucket(task.name, length)]
    return nupa.generate(tasks=names, min_length=length, max_length=length, **options) if names else []


def answer_by_length(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, items: Mapping[int, list[Example]], batch_size: int
) -> tuple[dict[int, dict[str, Any]], dict[str, str]]:
    """The results of each length, and the reason for each that is left out since it lies past a limit of the model."""
    answered, left_out = {}, {}
    for length, examples in items.items():
        size = math.ceil(batch_size / math.ceil(length / _FULL_BATCH))
        try:
            asked = Questions.of(examples, tokenizer, model.config)
            # Little room, or a model that never stops would take minutes.
            answered[length] = answer(model, tokenizer, asked, batch_size=size, progress=True, sharded=True, room=1)
        except NumValueError as error:
            left_out[str(length)] = str(error)
    if left_out:
        logger.warning("Not scored at length %s. %s", ", ".join(left_out), next(iter(left_out.values())))
    return answered, left_out


def score_longer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, items: Mapping[int, list[Example]], batch_size: int
) -> dict[str, Any]:
    """The results' field `longer`. Every process makes this call."""
    logger.info("Answering longer prompts, of length %s.", ", ".join(map(str, items)))
    answered, left_out = answer_by_length(model, tokenizer, items, batch_size)
    predictions = [each for results in answered.values() for each in results["predictions"]]
    fallback_count = sum(results["fallback_count"] for results in answered.values())
    if not predictions:
        return {"items": 0, "left_out": left_out, "predictions": []}
    aligned = [each for each in predictions if each["task"] in ALIGNED]
    return {
        **report.summarize(predictions, fallback_count=fallback_count),
        "aligned_by_length": report.summarize(aligned)["by_length"] if aligned else {},
        "left_out": left_out,
    }


def curves(results: dict[str, Any]) -> dict[str, pd.DataFrame]:
    """A run's `exact_match` by length, over all its tasks, over the aligned ones and over the hard cases, by label.

    `items` and `tasks` count those of that length, and `whole` says whether no task is missing.
    """

    def frame_of(records: list[dict[str, Any]]) -> pd.DataFrame:
        return pd.DataFrame(records, columns=["task", "length", "exact_match"]).fillna({"task": ""})

    frame = frame_of(results["predictions"] + results.get("longer", {}).get("predictions", []))
    aligned, count = frame[frame["task"].isin(ALIGNED)], frame["task"].nunique()
    groups = {f"all tasks ({count})" if count > 1 else "all items": frame}
    if 0 < len(aligned) < len(frame):
        groups[f"aligned tasks ({aligned['task'].nunique()})"] = aligned
    if hard := results.get("hard", {}).get("predictions"):
        groups["hard cases"] = frame_of(hard).assign(task="")
    found = {}
    for label, items in groups.items():
        counts = {"items": ("task", "size"), "tasks": ("task", "nunique")}
        curve = items.groupby("length").agg(exact_match=("exact_match", "mean"), **counts)
        found[label] = curve.assign(whole=curve["tasks"] == items["task"].nunique())
    return found


def table(results: dict[str, Any]) -> Table:
    """A row for each length. Those that are not among the `trained_lengths` say so."""
    found = curves(results)
    grid = Table(title="Exact match by length", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 2))
    grid.add_column("length", justify="right")
    grid.add_column("items", justify="right")
    for label in (*found, "in training"):
        grid.add_column(label)

    def cell(curve: pd.DataFrame, length: Any) -> str:
        if length not in curve.index:
            return ""
        row = curve.to_dict("index")[length]
        return f"{row['exact_match']:.3f}" + ("" if row["whole"] else f" (only {row['tasks']})")

    for length, items in next(iter(found.values()))["items"].to_dict().items():
        seen = "yes" if length in results["trained_lengths"] else "never"
        grid.add_row(str(length), str(items), *(cell(curve, length) for curve in found.values()), seen)
    return grid
