"""A table's predictor: a blend of our models, boosted trees and ridge, with intervals and importances.

Our models give an interval its shape, which is their 5% and 95% quantiles' distance from their mean. It is put around
the blend's prediction, and stretched until it holds the wanted share of the calibration rows, which nothing else has
learned from (conformalized quantile regression: Romano et al., arXiv:1905.03222; Sesia and Candès, arXiv:1909.05433).
"""

import logging
import math
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from numvalue.errors import NumValueError
from numvalue.tabular.columns import Oddities, Reading, column_of, read
from numvalue.tabular.facts import NETWORKS, Facts, Settings
from numvalue.tabular.networks import AT_ONCE, Networks, Prediction
from numvalue.tabular.splits import Split, shuffled_groups
from numvalue.tabular.target import Transform, check_outliers, target_values

if TYPE_CHECKING:
    from numvalue.tabular.classic import Classic

logger = logging.getLogger(__name__)

_LEAST_ROWS, _MODELS = 5, 3
_SHAPE, _LEAST_SIDE = math.log(0.95 / 0.05), 0.05  # the quantiles' log-odds, and each side's least share of the width
_WEIGHT_STEPS, _RESAMPLES, _LEAST_WEIGHT = 20, 200, 0.02
_SHUFFLED_CELLS = 4000  # over all columns, for the importances

Parts = dict[str, np.ndarray]


@dataclass
class Ensemble:
    facts: Facts
    networks: Networks
    classic: "Classic | None" = None  #: a folder without a blend has none

    @classmethod
    def fit(
        cls, table: pd.DataFrame, target: pd.Series, settings: Settings, *, progress: bool = False, tested: int = 0
    ) -> Self:
        """The columns' names are distinct texts. The last `tested` rows only help to tell what each column holds."""
        from numvalue.tabular.classic import Classic

        if (count := len(table) - tested) < _LEAST_ROWS or not table.shape[1]:
            raise NumValueError(
                f"The table has {count} sample(s) and {table.shape[1]} column(s) beside the target. "
                f"Give at least {_LEAST_ROWS} rows and one column."
            )
        values = target_values(target := target.set_axis(table.index))
        check_outliers(values, target)
        transform, columns = Transform.of(values[:count]), [column_of(str(name), own) for name, own in table.items()]
        name = target.name if isinstance(target.name, str) else "target"
        facts = Facts(settings=settings, columns=columns, target=name, transform=transform)
        logger.info("The columns hold: %s.", "; ".join(f"{each.name}: {each.kind}" for each in columns))

        readings, seed = read(columns, table, Oddities.none()), settings.random_state
        groups = shuffled_groups([each.values[:count] for each in readings], values[:count], seed)
        split = Split.of(groups, settings.n_models or (1 if settings.backbone else _MODELS))
        classic, trial = Classic.fit(readings, transform.share(values), split, seed)
        if trial.useless:
            facts.unread, names = trial.useless, ", ".join(repr(columns[place].name) for place in trial.useless)
            logger.info("Our models do without these columns, in which the trees found no signal: %s.", names)
        self = cls(facts, Networks(facts, []), classic)
        ours = self.networks.fit(table, readings, values, split.folds, progress)
        if settings.blend:
            true = transform.share(values[split.held])
            facts.weights = blend_weights({NETWORKS: transform.share(ours), **trial.predictions}, true)
        distinct = pd.DataFrame({"group": groups, "value": values[:count]}).iloc[split.calibration].drop_duplicates()
        self._calibrate(table.iloc[distinct.index], distinct["value"].to_numpy())
        return self

    def predict(self, table: pd.DataFrame, coverage: float | None, odd: Oddities) -> Prediction:
        """`table` has the training columns, in their order. Without a `coverage`, each interval is its mean alone."""
        score, found = None if coverage is None else self.score_for(coverage), []
        for start in range(0, len(table), AT_ONCE):
            piece = table.iloc[start : start + AT_ONCE]
            readings = read(self.facts.columns, piece, odd)
            if self.facts.score_kind == "log_odds":  # an early format, whose scores are levels of the quantiles
                mean, low, high = self.networks.predict(piece, readings, score)
            else:
                mean, below, above = self._shaped(piece, readings, None if score is None else _SHAPE)
                low, high = mean - (score or 0) * below, mean + (score or 0) * above
            found.append(self.facts.transform.bounded(np.array([mean, np.minimum(low, mean), np.maximum(high, mean)])))
        return Prediction(*np.concatenate(found, 1))

    def parts(self, table: pd.DataFrame) -> Parts:
        """Each part's own prediction."""
        readings = read(self.facts.columns, table, Oddities.none())
        found = {NETWORKS: self.networks.predict(table, readings, None).mean, **self._classic_parts(readings)}
        return {name: self.facts.transform.bounded(each) for name, each in found.items()}

    def score_for(self, coverage: float) -> float:
        """The calibration score at which an interval with this coverage ends."""
        if isinstance(coverage, bool) or not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
            raise NumValueError(f"The interval's coverage is {coverage!r}. Give a share between 0 and 1, such as 0.9.")
        scores = self.facts.scores
        if (rank := math.ceil(round((len(scores) + 1) * coverage, 9))) > len(scores):
            raise NumValueError(
                f"The intervals were calibrated on {len(scores)} rows, which vouch for a coverage of "
                f"{len(scores) / (len(scores) + 1):.4g} at most, not {coverage}. Ask for less, or fit more rows."
            )
        return scores[rank - 1]

    def _shaped(self, table: pd.DataFrame, readings: list[Reading], reach: float | None) -> list[np.ndarray]:
        """The blend's prediction, and how far an unstretched interval goes below and above it."""
        ours, weights = self.networks.predict(table, readings, reach), self.facts.weights
        parts = {NETWORKS: ours.mean, **(self._classic_parts(readings) if weights[NETWORKS] < 1 else {})}
        mean = self.facts.transform.bounded(np.sum([weights[name] * each for name, each in parts.items()], 0))
        least = np.maximum(_LEAST_SIDE * (ours.high - ours.low), 1e-9 * self.facts.transform.size)
        return [mean, np.maximum(ours.mean - ours.low, least), np.maximum(ours.high - ours.mean, least)]

    def _classic_parts(self, readings: list[Reading]) -> Parts:
        found = {} if self.classic is None else self.classic.predict(readings)
        return {name: self.facts.transform.of_share(each) for name, each in found.items()}

    def _calibrate(self, table: pd.DataFrame, values: np.ndarray) -> None:
        """The intervals' scores, and by how much the error on these rows grows when a column is shuffled."""
        facts, rng = self.facts, np.random.default_rng(self.facts.settings.random_state)
        mean, below, above = self._shaped(table, read(facts.columns, table, Oddities.none()), _SHAPE)
        facts.scores = np.sort(np.maximum((mean - values) / below, (values - mean) / above)).tolist()

        count = int(np.clip(_SHUFFLED_CELLS // table.shape[1], 50, min(10 * len(table), 500) + 50))
        rows, donors = np.resize(rng.permutation(len(table)), count), rng.integers(len(table), size=count)
        shuffled = [table.iloc[rows].copy() for _ in facts.columns]
        for place, each in enumerate(shuffled):
            each.isetitem(place, table.iloc[donors, place].array)
        means = self.predict(pd.concat(shuffled), None, Oddities.none()).mean.reshape(-1, count)
        missed = (np.vstack([mean[rows], means]) - values[rows]) / facts.transform.size
        errors = np.sqrt(np.square(missed).mean(1)) * facts.transform.size
        facts.importances = (errors[1:] - errors[0]).tolist()


def blend_weights(parts: Parts, true: np.ndarray) -> dict[str, float]:
    """Those with the least squared error, averaged over resamples of the rows, so that a few rows cannot decide."""
    steps = product(range(_WEIGHT_STEPS + 1), repeat=len(parts))
    choices = np.array([each for each in steps if sum(each) == _WEIGHT_STEPS]) / _WEIGHT_STEPS
    errors = np.square(choices @ np.array(list(parts.values())) - true)
    shares = np.random.default_rng(0).exponential(size=(len(true), _RESAMPLES))
    weights = choices[(errors @ shares).argmin(0)].mean(0)
    weights[weights < _LEAST_WEIGHT] = 0
    return dict(zip(parts, (weights / weights.sum()).tolist(), strict=True))
