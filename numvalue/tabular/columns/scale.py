"""One measurement, on a scale that all share, so that each gets the encoder's whole resolution."""

from typing import ClassVar, Self

import numpy as np
from pydantic import BaseModel
from scipy import sparse
from scipy.special import ndtri

from numvalue.tabular.columns.base import MISSING_TOKEN, Inputs, Oddities, one_hot

_KNOTS, _BENDS = 129, 6  # quantiles that are kept, and the straight pieces of the curve that ridge can learn
_LARGEST = 1e300


class Scale(BaseModel):
    """A field whose values are floats, with NaN for a missing one."""

    free: ClassVar[bool] = False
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

    def noted(self, values: np.ndarray, name: str, odd: Oddities) -> np.ndarray:
        odd.outside[name] += int(((values < self.knots[0]) | (values > self.knots[-1])).sum())
        odd.missing[name] += int(np.isnan(values).sum()) * self.complete
        return values

    def scaled(self, values: np.ndarray) -> np.ndarray:
        """The mean of the rank's normal score and a squashed standard score, which still grows past the last knot."""
        values = self._filled(values)
        scaled: np.ndarray = (np.arcsinh(self._standard(values)) + ndtri(self._ranked(values))) / 2
        return scaled

    def tokens(self, place: int) -> list[str]:
        return []

    def spelled(self, values: np.ndarray, place: int) -> list[str]:
        return [MISSING_TOKEN if value != value else f" {value:.4f}" for value in self.scaled(values).tolist()]

    def inputs(self, values: np.ndarray) -> Inputs:
        """Ridge gets the value itself within the training range, a curve over its rank, and whether it is missing."""
        missing = np.isnan(values := self._filled(values))
        line = self._standard(values.clip(self.knots[0], self.knots[-1]))
        line /= max(float(self._standard(np.array(self.knots)).std()), 1)
        share, piece = np.modf(np.nan_to_num(self._ranked(values)) * _BENDS)
        pieces = np.where(missing, -1, piece.astype(int)), np.where(missing, -1, piece.astype(int) + 1)
        curve = one_hot(pieces[0], _BENDS + 1, 1 - share) + one_hot(pieces[1], _BENDS + 1, share)
        ridge = sparse.hstack([np.c_[np.nan_to_num(line), missing], curve / 2], "csr")
        return Inputs(sparse.csr_matrix(self.scaled(values)[:, None]), ridge)

    def _filled(self, values: np.ndarray) -> np.ndarray:
        """A model that has never seen it missing gets the median."""
        return np.where(np.isnan(values) & self.complete, np.interp(0.5, self.ranks, self.knots), values)

    def _ranked(self, values: np.ndarray) -> np.ndarray:
        ranked: np.ndarray = np.interp(values, self.knots, self.ranks)
        return ranked

    def _standard(self, values: np.ndarray) -> np.ndarray:
        low, middle, high = np.interp([0.1, 0.5, 0.9], self.ranks, self.knots)
        with np.errstate(over="ignore"):
            standard: np.ndarray = ((values - middle) / ((high - low) / 2.56 or 1)).clip(-1e6, 1e6)
        return standard
