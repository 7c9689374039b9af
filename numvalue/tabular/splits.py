"""Which rows are held out from what. The copies of a row stay on one side, or its error would look too small."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

_FEW_KINDS = 20
_HELD_SHARE, _LEAST_HELD, _MOST_HELD = 0.1, 10, 1000
_TENTHS = 10

Fold = tuple[np.ndarray, np.ndarray]  #: the rows that a model learns from, and those that it holds out


def shuffled_groups(columns: list[np.ndarray], values: np.ndarray, seed: int) -> np.ndarray:
    """(N,) a group for each row, numbered from 0 in a random order. Rows with equal values share one.

    That is not so where a few kinds of row recur with various targets: new rows will then be of those kinds too.
    """
    table = pd.DataFrame(dict(enumerate(columns)))
    groups = table.groupby(list(table), dropna=False, sort=False).ngroup().to_numpy()
    kinds, pairs = groups.max() + 1, len(set(zip(groups, values, strict=True)))
    if kinds < _FEW_KINDS or (kinds <= len(table) / 10 and pairs > 1.5 * kinds):
        groups = np.arange(len(table))
    shuffled: np.ndarray = np.random.default_rng(seed).permutation(groups.max() + 1)[groups]
    return shuffled


class Split(NamedTuple):
    calibration: np.ndarray  #: rows that no model and no weight learns from
    folds: list[Fold]  #: of the others: each model stops early on its own, and the weights are chosen on those
    tenths: list[Fold]  #: of the same rows, so that each is held out once

    @property
    def held(self) -> np.ndarray:
        """The folds' held-out rows, fold after fold."""
        return np.concatenate([held for _, held in self.folds])

    @classmethod
    def of(cls, groups: np.ndarray, models: int) -> Self:
        """An interval of 90% needs 9 calibration rows, and one of 95% needs 19."""
        count = int(groups.max()) + 1
        least = np.clip(count // 4, 9, 19) if count >= 18 else count // 4
        learned = count - int(max(min(count / 10, 6 * count**0.5), least))
        size = min(max(round(_HELD_SHARE * learned), min(_LEAST_HELD, learned // 4)), _MOST_HELD)
        rows = np.flatnonzero(groups < learned)
        own = groups[rows]

        def fold(held: np.ndarray) -> Fold:
            return rows[~held], rows[held]

        folds = [fold((own - number * size) % learned < size) for number in range(models)]
        tenths = [fold(own % _TENTHS == number) for number in range(min(_TENTHS, learned))]
        return cls(np.flatnonzero(groups >= learned), folds, tenths)
