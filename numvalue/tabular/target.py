"""The target: its values, and the transform under which it is learned."""

import logging
from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.stats import skew

from numvalue.errors import NumValueError, shorten
from numvalue.numerals import CURRENCY_SIGNS
from numvalue.tabular.cells import first_amount, place_of, plain_numbers, texts_of

logger = logging.getLogger(__name__)

_POWERS, _TOLERATED_SKEW = (1.0, 0.5, 0.25), 1.0
_FAR, _TOO_FAR = 30, 1e4  # the distance of a few targets from all others, in ranges of those


def target_values(cells: pd.Series) -> np.ndarray:
    """Each cell's number. A sign such as $ or % may stand with it, if all cells have the same."""
    values = plain_numbers(cells)
    if values is None:
        parts = [first_amount(text) for text in texts_of(cells)]
        usual = pd.Series([rest for _, rest in parts]).mode()[0]
        usual = usual if usual in (*CURRENCY_SIGNS, "%") else ""
        values = np.array([found[0] if found and rest in (usual, "+") else np.nan for found, rest in parts])
    if len(bad := np.flatnonzero(~np.isfinite(values))):
        text, others = texts_of(cells.iloc[bad[:1]])[0], f" So it is in {len(bad) - 1} more row(s)." * (len(bad) > 1)
        one_row, all_rows = "Write it like -1234.5, or remove the row", "Choose a column of numbers without units"
        remedy = all_rows if len(bad) == len(cells) else one_row
        problem = f"{shorten(text)} is not a finite number" if text else "is missing (NaN or empty)"
        raise NumValueError(f"{place_of(cells, int(bad[0]))}: the target {problem}.{others} {remedy}.")
    return values


def check_outliers(values: np.ndarray, cells: pd.Series) -> None:
    """A code for a missing value, such as -999999, would decide the squared error alone."""
    distances = abs(values - np.median(values))
    order = np.argsort(-distances, kind="stable")
    for count in range(1, len(values) // 50 + 2 if len(values) >= 10 else 0):
        if (span := np.ptp(values[order[count:]])) and (far := distances[order[count - 1]] / span) > _FAR:
            at, others = int(order[0]), values[order[count:]]
            problem = (
                f"{place_of(cells, at)}: the target {values[at]:g} is one of {count} far from all others, which lie "
                f"between {others.min():g} and {others.max():g}. Mend or remove such rows, or fit the logarithm."
            )
            if far > _TOO_FAR:
                raise NumValueError(problem)
            logger.warning("%s", problem)
            return


class Transform(BaseModel):
    """A root of the distance from `origin`, standardised. It draws in a long tail of large values."""

    origin: float
    size: float  #: the greatest distance, which keeps the other figures near 1 in any unit
    power: float
    center: float = 0.0
    spread: float = 1.0
    sign: int = 0  #: 1 if no training value was negative, and -1 if none was positive

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """The mildest root that leaves little skew."""
        if values.min() == values.max():
            raise NumValueError(
                f"The target is {values[0]:g} in every row, so there is nothing to learn. Choose another column."
            )
        origin = 0.0 if 0 <= values.min() <= np.ptp(values) / 10 else float(values.min())
        for power in _POWERS:
            roots = (chosen := cls(origin=origin, size=values.max() - origin, power=power)).apply(values)
            if skew(roots) < _TOLERATED_SKEW:
                break
        sign = int(values.min() >= 0) - int(values.max() <= 0)
        return chosen.model_copy(update={"center": float(roots.mean()), "spread": float(roots.std()), "sign": sign})

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (_raised(self.share(values), self.power) - self.center) / self.spread

    def undo(self, standard: np.ndarray) -> np.ndarray:
        return self.of_share(_raised(standard * self.spread + self.center, 1 / self.power))

    def share(self, values: np.ndarray) -> np.ndarray:
        """Without the root, for the trees and ridge: the training values lie between 0 and 1."""
        return (values - self.origin) / self.size

    def of_share(self, shares: np.ndarray) -> np.ndarray:
        return self.origin + self.size * shares

    def bounded(self, values: np.ndarray) -> np.ndarray:
        return np.where(values * self.sign < 0, 0.0, values)


def _raised(values: np.ndarray, power: float) -> np.ndarray:
    raised: np.ndarray = np.sign(values) * abs(values) ** power
    return raised
