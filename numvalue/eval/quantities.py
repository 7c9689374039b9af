"""Metrics for answers that are quantities, where a near miss is better than a far one."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.stats import rankdata

from numvalue.eval import answers
from numvalue.eval.notation import quantities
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


def true_value(completion: str) -> float | None:
    """That of a completion with a final answer, or with one number. None for any other."""
    found = quantities(answers.reference(completion) or completion)
    return _value(found[0].text) if len(found) == 1 else None


def paired_values(predictions: Iterable[Mapping[str, Any]]) -> tuple[np.ndarray, np.ndarray, int] | None:
    """The true values, the written ones, and how many items got none. None unless each true answer is a number.

    An item without a written number gets the mean of the true values: leaving it out would reward silence on hard ones.
    """
    pairs = []
    for each in predictions:
        if (true := true_value(each["completion"])) is None:
            return None
        found = quantities(each["prediction"])
        pairs.append((true, _value(found[0].text) if found else None))
    true_values, written = np.array(pairs, float).T
    lacking = np.isnan(written)
    return true_values, np.where(lacking, (true_values / len(pairs)).sum(), written), int(lacking.sum())


def _value(text: str) -> float | None:
    top, _, bottom = plainly(text).partition("/")
    with suppress(ZeroDivisionError):
        if math.isfinite(value := float(top) / float(bottom or 1)):
            return value
    return None
