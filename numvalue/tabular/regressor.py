"""`NumValueRegressor`: an `Ensemble` as a scikit-learn estimator."""

import os
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from numvalue.errors import NumValueError, needs_extra
from numvalue.tabular import storage
from numvalue.tabular.columns import Oddities
from numvalue.tabular.ensemble import Ensemble
from numvalue.tabular.facts import Facts, Settings
from numvalue.tabular.marks import Marks, column_with_points, with_points
from numvalue.tabular.networks import Prediction
from numvalue.tabular.target import target_values
from numvalue.tabular.totals import are_totals
from numvalue.training.recipe_files import validated

with needs_extra("NumValueRegressor", "tables"):
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.metrics import r2_score
    from sklearn.utils import check_array, check_consistent_length, check_random_state, column_or_1d
    from sklearn.utils.validation import check_is_fitted


class NumValueRegressor(RegressorMixin, BaseEstimator):
    """Predicts a quantity from rows of numbers, categories and text. Cells may be missing, and need no encoding.

    Args:
        backbone: a pretrained causal LM's folder or hub id, to be tuned with LoRA. By default small models are
            trained from scratch.
        n_models: how many are averaged. By default 3, or 1 with a `backbone`.
        max_steps: for each model. By default it grows with the rows. Training may stop earlier.
        random_state: the seed, or None for another at each fit.
        overrides: changes to each model's recipe by dotted key, such as `{"backbone.config.hidden_size": 128}`.
        blend: whether the prediction also draws on boosted trees and ridge, as far as held-out rows favour them.
        verbose: show a progress bar.

    Attributes:
        weights_: by part of the blend, its share of the prediction.
        importances_: a Series by column: how much the root mean square error on held-out rows grows when the column
            is shuffled, in the target's unit.
    """

    def __init__(
        self,
        *,
        backbone: str | os.PathLike[str] | None = None,
        n_models: int | None = None,
        max_steps: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
        overrides: dict[str, Any] | None = None,
        blend: bool = True,
        verbose: bool = False,
    ) -> None:
        self.backbone, self.n_models, self.max_steps = backbone, n_models, max_steps
        self.random_state, self.overrides, self.blend, self.verbose = random_state, overrides, blend, verbose

    def fit(self, X: Any, y: Any) -> Self:
        """`X` is a DataFrame or an array with a row for each value of `y`."""
        if y is None:
            raise NumValueError("fit requires y to be passed, but the target y is None. Pass one number for each row.")
        options = self.get_params()
        if isinstance(self.backbone, os.PathLike):
            options["backbone"] = os.fspath(self.backbone)
        if self.random_state is None or isinstance(self.random_state, np.random.RandomState):
            options["random_state"] = check_random_state(self.random_state).randint(2**31 - 1)
        settings = validated(Settings, options, "NumValueRegressor")
        table, named = _table(X)
        check_consistent_length(table, target := _target(y))
        mark = Marks(table, target.to_frame()).decided()
        table, target = with_points(table, mark), column_with_points(target, mark)
        kept = ~are_totals(table, target)
        ensemble = Ensemble.fit(table[kept], target[kept], settings, progress=self.verbose)
        ensemble.facts.named, ensemble.facts.decimal = named, mark
        return self._holding(ensemble)

    def predict(self, X: Any) -> np.ndarray:
        """The expected value for each row. A DataFrame's columns are matched by name."""
        return self._predict(self._columns(X), None).mean

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """`(low, high)`. Of rows like those of training, a share `coverage` has its true value between the two."""
        _, low, high = self._predict(self._columns(X), float("nan") if coverage is None else coverage)
        return low, high

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R², for any targets that `fit` takes, and without rows of totals."""
        table, cells = self._columns(X), _target(y)
        check_consistent_length(table, cells)
        cells = column_with_points(cells, Marks(cells.to_frame()).decided(self._facts.decimal))
        kept = ~are_totals(table, cells)
        weights = None if sample_weight is None else np.asarray(sample_weight)[kept]
        return float(r2_score(target_values(cells[kept]), self._predict(table[kept], None).mean, sample_weight=weights))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Into a new folder, without a pickle. `load` and `numvalue predict` open it."""
        check_is_fitted(self)
        storage.save(self._ensemble, Path(folder))

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """From a folder that `save` or `numvalue fit` wrote."""
        ensemble = storage.open_ensemble(folder)
        return cls(**dict(ensemble.facts.settings))._holding(ensemble)

    @property
    def _facts(self) -> Facts:
        check_is_fitted(self)
        return self._ensemble.facts

    def _holding(self, ensemble: Ensemble) -> Self:
        facts, names = ensemble.facts, [column.name for column in ensemble.facts.columns]
        self._ensemble, self.n_features_in_, self.weights_ = ensemble, len(names), facts.weights
        if facts.importances is not None:  # an early format has none
            self.importances_ = pd.Series(facts.importances, names, name="importance")
        if facts.named:
            self.feature_names_in_ = np.array(names, object)
        elif hasattr(self, "feature_names_in_"):  # from an earlier fit
            del self.feature_names_in_
        return self

    def _columns(self, X: Any) -> pd.DataFrame:
        """Those of the fit, in its order, and with decimal points."""
        facts, (table, named) = self._facts, _table(X)
        names = [column.name for column in facts.columns]
        lacking = [name for name in names if name not in table]
        if named and not lacking:
            table = table[names]
        elif named and facts.named:
            raise NumValueError(f"X lacks the column {lacking[0]!r}, which fit had. Add it, with the same spelling.")
        elif table.shape[1] != len(names):
            raise NumValueError(
                f"X has {table.shape[1]} features, but NumValueRegressor is expecting {len(names)} features "
                "as input. Pass the columns that fit had, in their order."
            )
        table = table.set_axis(names, axis=1)
        return with_points(table, Marks(table[facts.amounts]).decided(facts.decimal))

    def _predict(self, table: pd.DataFrame, coverage: float | None) -> Prediction:
        found = self._ensemble.predict(table, coverage, odd := Oddities.none())
        odd.report()
        return found

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = tags.input_tags.categorical = True
        return tags


def _table(X: Any) -> tuple[pd.DataFrame, bool]:
    """With texts as its columns' names, and whether it came with labels of any type."""
    X = X.to_pandas() if hasattr(X, "to_pandas") else X  # a table of Arrow or Polars
    if not isinstance(X, pd.DataFrame):
        X = pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False))
    if X.empty:
        raise NumValueError(f"X is empty: it has {len(X)} rows and {X.shape[1]} columns. Pass a table with both.")
    table = X.set_axis(list(map(str, X.columns)), axis=1)
    for name in table.columns[table.columns.duplicated()]:
        raise NumValueError(f"Two columns of X are named {name!r}. Rename one.")
    return table, list(X.columns) != list(range(X.shape[1]))


def _target(y: Any) -> pd.Series:
    return y if isinstance(y, pd.Series) else pd.Series(column_or_1d(y, warn=True))
