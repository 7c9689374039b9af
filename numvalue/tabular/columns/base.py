"""What every type of column has, and the fields into which it reads its cells."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import ClassVar, NamedTuple, Protocol, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy import sparse

from numvalue.errors import NumValueError, shorten
from numvalue.numerals import GRAMMAR_VERSION
from numvalue.tabular.cells import cleaned, place_of, sign_last, texts_of

logger = logging.getLogger(__name__)

MISSING_TOKEN, UNKNOWN_TOKEN, END_TOKEN = "<missing>", "<unknown>", "<end>"


class Oddities(NamedTuple):
    """By column, counts of the cells that can be read, but are unlike those of training."""

    unseen: Counter[str]
    outside: Counter[str]
    missing: Counter[str]

    @classmethod
    def none(cls) -> Self:
        return cls(Counter(), Counter(), Counter())

    def report(self) -> None:
        kinds = (
            "cell(s) have a category unseen in training",
            "value(s) lie outside the training range",
            "value(s) are missing where no training row's was",
        )
        for kind, counts in zip(kinds, self, strict=True):
            if counts.total():
                where = ", ".join(f"{count} in {name!r}" for name, count in (+counts).most_common())
                logger.warning(
                    "%d %s: %s. Their rows got a prediction, which is less sure.", counts.total(), kind, where
                )


class Inputs(NamedTuple):
    """A field's values for the trees (N, A) and for ridge (N, B)."""

    trees: sparse.csr_matrix
    ridge: sparse.csr_matrix
    categorical: bool = False  #: whether the trees' are codes without an order


class Field(Protocol):
    """One measurement, category or text of each row. `place` is its column's in the table."""

    free: ClassVar[bool]  #: whether it takes any number of tokens, and so comes after those that take one or none

    def tokens(self, place: int) -> list[str]:
        """Those of its own in a new model's vocabulary."""

    def spelled(self, values: np.ndarray, place: int) -> list[str]:
        """For a new model's prompts."""

    def inputs(self, values: np.ndarray) -> Inputs: ...


class Column(BaseModel):
    """It is stored as it stands. A table of an early format keeps the `grammar_version` that it was fitted with."""

    name: str
    grammar_version: int = GRAMMAR_VERSION

    @property
    def kind(self) -> str:
        """For the user to check."""
        raise NotImplementedError

    @property
    def fields(self) -> Sequence[Field]:
        raise NotImplementedError

    def read(self, cells: pd.Series, odd: Oddities) -> list[np.ndarray]:
        """(N,) for each field. A cell that is not of this type is refused."""
        raise NotImplementedError

    def shown(self, cells: pd.Series) -> list[str]:
        """For a pretrained model's prompts. A missing cell is empty."""
        return self.texts(cells)

    def texts(self, cells: pd.Series) -> list[str]:
        if self.grammar_version == 1:
            return texts_of(cells)
        return list(map(cache(lambda text: sign_last(cleaned(text))), texts_of(cells)))

    def refusal(self, cells: pd.Series, at: int, problem: str) -> NumValueError:
        (text,) = texts_of(cells.iloc[at : at + 1])
        return NumValueError(f"{place_of(cells, at)}: the column {self.name!r} has {shorten(text)}, {problem}")


def one_hot(indices: np.ndarray, count: int, weights: np.ndarray | None = None) -> sparse.csr_matrix:
    """(N, count), with an empty row for an index of -1."""
    rows = np.flatnonzero(indices >= 0)
    values = np.ones(len(rows)) if weights is None else weights[rows]
    return sparse.csr_matrix((values, (rows, indices[rows])), (len(indices), count))
