"""The target: its values, and the transform under which it is learned."""

from typing import Self

import numpy as np
import pandas as pd
from pydantic import BaseModel
from scipy.stats import skew

from numvalue.errors import NumValueError, shorten
from numvalue.numerals import CURRENCY_SIGNS
from numvalue.tabular.cells import plain_numbers, sign_last, split, texts_of

_POWERS, _TOLERATED_SKEW = (1.0, 0.5, 0.25), 1.0


def place_of(rows: pd.DataFrame | pd.Series, at: int) -> str:
    """A row's name in a message. One from a file has its place there as its label."""
    label = rows.index[at]
    from_file = isinstance(label, str) and label.rpartition(" ")[0].endswith((", line", ", row"))
    return str(label) if from_file else f"Row {label}"


def target_values(cells: pd.Series) -> np.ndarray:
    """Each cell's number. A sign such as $ or % may stand with it, if all cells have the same."""
    values = plain_numbers(cells)
    if values is None:
        parts = [split(sign_last(text), 1) for text in texts_of(cells)]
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


class Transform(BaseModel):
    """A root of the distance from `origin`, standardised. It draws in a long tail of large values."""

    origin: float
    size: float  #: the greatest distance, which keeps the other figures near 1 in any unit
    power: float
    center: float = 0.0
    spread: float = 1.0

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
        return chosen.model_copy(update={"center": float(roots.mean()), "spread": float(roots.std())})

    def apply(self, values: np.ndarray) -> np.ndarray:
        return (_raised((values - self.origin) / self.size, self.power) - self.center) / self.spread

    def undo(self, standard: np.ndarray) -> np.ndarray:
        return self.origin + self.size * _raised(standard * self.spread + self.center, 1 / self.power)


def _raised(values: np.ndarray, power: float) -> np.ndarray:
    raised: np.ndarray = np.sign(values) * abs(values) ** power
    return raised
