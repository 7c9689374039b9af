"""What each column holds, as learned from the training rows.

A cell is some *measurements*, which are numbers at like places in all cells, and a *rest*: a category or free text.
So `74 bhp` is one measurement and the category `bhp`.
"""

from collections.abc import Iterable
from functools import cache, partial
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.special import ndtri

from numvalue.errors import NumValueError, shorten
from numvalue.numerals import GRAMMAR_VERSION
from numvalue.tabular.cells import DECIMAL_COMMA, DECIMAL_POINT, plain_numbers, sign_last, split, texts_of

_KNOTS, _MOST_MEASUREMENTS, _FEW_CATEGORIES = 129, 32, 30
_LARGEST = 1e300


class Scale(BaseModel):
    """Puts one measurement on a scale that all share, so that each gets the encoder's whole resolution."""

    knots: list[float]  #: distinct quantiles of the training values, from the least to the greatest
    ranks: list[float]  #: of the knots
    complete: bool  #: whether no training row lacked it

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        known = values[~np.isnan(values)].clip(-_LARGEST, _LARGEST)
        quantiles = np.quantile(known if len(known) else [0.0], np.linspace(0, 1, _KNOTS), method="nearest")
        knots, first, ties = np.unique(quantiles, return_index=True, return_counts=True)
        ranks = (first + ties / 2) / _KNOTS
        return cls(knots=knots.tolist(), ranks=ranks.tolist(), complete=len(known) == len(values))

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The mean of the rank's normal score and a squashed standard score, which still grows past the last knot."""
        low, middle, high = np.interp([0.1, 0.5, 0.9], self.ranks, self.knots)
        if self.complete:  # the model has never seen it missing
            values = np.where(np.isnan(values), middle, values)
        with np.errstate(over="ignore"):
            standard = ((values - middle) / ((high - low) / 2.56 or 1)).clip(-1e6, 1e6)
        scaled: np.ndarray = (np.arcsinh(standard) + ndtri(np.interp(values, self.knots, self.ranks))) / 2
        return scaled


class Column(BaseModel):
    name: str
    measurements: list[Scale] = []
    categories: list[str] | None = None  #: None for free text
    in_text: Scale | None = None  #: of the numbers in free text. None in codes, where case and each digit count
    grammar_version: int = 1  #: the default is for a file of format version 1

    @classmethod
    def of(cls, name: str, cells: pd.Series) -> Self:
        new = partial(cls, name=name, grammar_version=GRAMMAR_VERSION)
        if (plain := plain_numbers(cells)) is not None:
            return new(measurements=[Scale.of(plain)], categories=[""])
        count = _measurement_count(name, texts := new().texts(cells))
        values, rests = _parted(texts, count)
        scales, seen = [Scale.of(each) for each in values.T], set(rests)
        prose = sum(" " in rest for rest in rests) > sum(map(bool, rests)) / 2
        # Whole cells are categories if they recur. Those of several words must do so often, or their words tell more.
        if len(seen) <= max(min(_FEW_CATEGORIES, len(rests) / 2), len(rests) / (100 if prose else 4)):
            if count and np.isnan(values[[not rest for rest in rests]]).all():  # the missing measurement says it
                seen.discard("")
            return new(measurements=scales, categories=sorted(seen))
        inside = np.array([value for rest in seen for value in split(rest, len(rest))[0]] if prose else [])
        return new(measurements=scales, in_text=Scale.of(inside) if prose else None)

    def read(self, cells: pd.Series) -> tuple[np.ndarray, list[str]]:
        """The measurements (N, K), with NaN for a missing one, and the rests."""
        if len(self.measurements) == 1 and (plain := plain_numbers(cells)) is not None:
            return plain[:, None], [""] * len(cells)
        texts = self.texts(cells)
        if len(self.measurements) == 1:
            _refuse_decimal_commas(self.name, texts)
        return _parted(texts, len(self.measurements))

    def texts(self, cells: pd.Series) -> list[str]:
        return texts_of(cells) if self.grammar_version == 1 else list(map(cache(sign_last), texts_of(cells)))

    @property
    def kind(self) -> str:
        """For the user to check."""
        count, categories = len(self.measurements), len(self.categories or ())
        parts = ["a number" if count == 1 else f"{count} numbers"] * bool(count)
        parts += ["text"] if self.categories is None else [f"{categories} categories"] * (categories > 1)
        return " and ".join(parts) or "constant"


def _parted(texts: list[str], count: int) -> tuple[np.ndarray, list[str]]:
    parts = {text: split(text, count) for text in set(texts)}
    padded = {text: values + [np.nan] * (count - len(values)) for text, (values, _) in parts.items()}
    return np.array([padded[text] for text in texts]).reshape(len(texts), count), [parts[text][1] for text in texts]


def _measurement_count(name: str, texts: list[str]) -> int:
    """Above 0 if the cells differ mostly by their numbers: then as many as one in ten of those with numbers has."""
    parts = {text: split(text, _MOST_MEASUREMENTS) for text in texts}
    counts = [len(values) for values, _ in parts.values() if values]
    if not counts or len({rest for values, rest in parts.values() if values or rest}) > max(len(parts) / 2, 1):
        return 0
    if not any(map(DECIMAL_POINT.fullmatch, parts)):
        _refuse_decimal_commas(name, parts)
    return int(np.quantile(counts, 0.9, method="higher"))


def _refuse_decimal_commas(name: str, texts: Iterable[str]) -> None:
    if comma := next((text for text in texts if "," in text and DECIMAL_COMMA.fullmatch(text)), None):
        raise NumValueError(
            f"The column {name!r} has {shorten(comma)}, which looks like a decimal comma. Write a point: "
            "pandas.read_csv does so with decimal=',', but only in cells without a unit. numvalue fit and predict take "
            "--decimal comma. If it is a list, put a space after each comma."
        )
