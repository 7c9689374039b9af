"""Metrics for answers that are quantities, where a near miss is better than a far one."""

import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.stats import rankdata

from numvalue.data.nupa.tasks import TASKS
from numvalue.eval import answers
from numvalue.eval.notation import is_whole, plain, quantities
from numvalue.numerals import plainly

#: By name: the title, and whether more is better.
NUMERIC = {"rmse": ("RMSE", False), "mae": ("MAE", False), "r2": ("R²", True), "spearman": ("Rank correlation", True)}


def numeric_metrics(true: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Where all true values are equal, R² is 1 or 0 as in scikit-learn. Without two ranks, their correlation is 0."""
    unit = float(max(abs(true).max(), abs(predicted).max())) or 1.0  # no square may overflow
    missed = predicted / unit - true / unit
    error, spread = math.hypot(*missed), math.hypot(*(true / unit - (true / unit).mean()))
    ranked = np.ptp(true / unit) and np.ptp(predicted / unit)
    found = {
        "rmse": error / math.sqrt(len(true)) * unit,
        "mae": float(abs(missed).mean()) * unit,
        "r2": 1 - (error / spread) * (error / spread) if true.min() < true.max() and spread else float(not error),
        "spearman": float(np.corrcoef(rankdata(true), rankdata(predicted))[0, 1]) if ranked else 0.0,
    }
    return {name: max(min(value, sys.float_info.max), -sys.float_info.max) for name, value in found.items()}


def true_answer(completion: str) -> str:
    """The final answer after `####`, or a completion's only number. Empty for any other."""
    if found := answers.reference(completion):
        return found
    numbers = quantities(text := plain(completion))
    return numbers[0].text if len(numbers) == 1 and is_whole(numbers[0], text) else ""


def true_value(completion: str) -> float | None:
    return _value(true_answer(completion))


def final_answers(record: Mapping[str, Any]) -> tuple[str, str]:
    """The true number of a prediction's record and the written one, each empty if there is none."""
    true, written = true_answer(record["completion"]), record["prediction"]
    if record.get("task") in TASKS or answers.reference(record["completion"]):  # scoring has picked it out
        return true, written
    if written == record["completion"].strip():
        return true, true
    return true, answers.final_answer(written, finished=record.get("finished", True))


def has_value(record: Mapping[str, Any]) -> bool:
    """Whether the final answer is the true number, in whatever words. NUPA has its own rule."""
    if record["exact_match"] or record["task"] in TASKS:
        return bool(record["exact_match"])
    true, written = final_answers(record)
    return bool(true and written) and answers.same_value(true, written)


def value_match(predictions: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """The share that `has_value`, if any item outside NUPA asks for a number."""
    if not any(each["task"] not in TASKS and true_answer(each["completion"]) for each in predictions):
        return {}
    return {"value_match": sum(map(has_value, predictions)) / len(predictions)}


def paired_values(predictions: Iterable[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The true values, the written ones, and how many items got none. None unless each true answer is a number.

    An item without a written number gets the mean of the true values: leaving it out would reward silence on hard ones.
    """
    pairs = []
    for each in predictions:
        pairs.append(pair := tuple(map(_value, final_answers(each))))
        if pair[0] is None:
            return None
    true_values, written = np.array(pairs, float).T
    lacking = np.isnan(written)
    return true_values, np.where(lacking, (true_values / len(pairs)).sum(), written), int(lacking.sum())


def _value(text: str) -> float | None:
    top, _, bottom = plainly(text).partition("/")
    with suppress(ZeroDivisionError, ValueError):
        if math.isfinite(value := float(top) / float(bottom or 1)):
            return value
    return None
