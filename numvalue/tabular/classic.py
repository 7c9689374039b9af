"""Boosted trees and ridge on the fields that we read, which are the other parts of a blend."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from safetensors.numpy import load_file, save
from scipy import sparse

from numvalue.errors import needs_extra
from numvalue.tabular.columns import Reading
from numvalue.tabular.facts import RIDGE, TREES
from numvalue.tabular.splits import Fold, Split

with needs_extra("Fitting a table, and a blend's prediction,", "tables"):
    import lightgbm
    from sklearn.linear_model import Ridge

_RIDGE_FILE = "ridge.safetensors"
_PENALTIES = (0.01, 0.1, 0.3, 1, 3, 10, 100)
_BOOSTING = {
    "objective": "l2",
    "learning_rate": 0.06,
    "feature_fraction": 0.6,
    "bagging_fraction": 0.8,
    "lambda_l2": 1,
    "min_data_per_group": 10,
    "deterministic": True,
    "force_col_wise": True,
    "verbosity": -1,
}
_VARIANTS = ({"min_data_in_leaf": 8}, {"min_data_in_leaf": 3, "extra_trees": True})  # sharp steps, or smooth ones
_MOST_ROUNDS, _PATIENCE, _LEAST_BAGGED = 2000, 40, 20
_NARROW, _ALWAYS_READ = 12, 8  # columns: up to which all are read, and that are read of any table


class _Features(NamedTuple):
    trees: sparse.csr_matrix
    ridge: sparse.csr_matrix
    categorical: list[int]  #: among the trees' features
    places: np.ndarray  #: of each one's column

    @classmethod
    def of(cls, readings: list[Reading]) -> Self:
        trees, ridge, coded = zip(*(each.field.inputs(each.values) for each in readings), strict=True)
        widths = [each.shape[1] for each in trees]
        categorical, places = np.repeat(coded, widths), np.repeat([each.place for each in readings], widths)
        return cls(
            sparse.hstack(trees, "csr"), sparse.hstack(ridge, "csr"), np.flatnonzero(categorical).tolist(), places
        )


class Trial(NamedTuple):
    """What a fit tells of the folds' held-out rows."""

    predictions: dict[str, np.ndarray]  #: by part, fold after fold
    useless: list[int]  #: the places of the columns whose numbers and categories do not help the trees


@dataclass
class Classic:
    """Its targets are a `Transform.share`. Trees are poor at text, so they also get ridge's view of a row with some."""

    coefficients: np.ndarray  #: of ridge, with the intercept last
    boosters: list[Any]

    @classmethod
    def fit(cls, readings: list[Reading], values: np.ndarray, split: Split, seed: int) -> tuple[Self, Trial]:
        features, folds = _Features.of(readings), split.folds

        def ridge(penalty: float, rows: np.ndarray) -> np.ndarray:
            with warnings.catch_warnings(action="ignore"):  # of slow convergence, at a penalty that then loses
                fitted = Ridge(penalty).fit(features.ridge[rows], values[rows])
            return np.append(fitted.coef_, fitted.intercept_)

        def held_out(penalty: float, some: list[Fold]) -> np.ndarray:
            return np.concatenate([_linear(features.ridge[held], ridge(penalty, rest)) for rest, held in some])

        held = np.concatenate([held for _, held in split.tenths])
        tried = split.tenths[: 1 + 1500 // len(split.tenths[0][1])]
        true = values[held[: sum(len(held) for _, held in tried)]]
        penalty = min(_PENALTIES, key=lambda each: np.square(held_out(each, tried) - true).sum())
        by_ridge = np.zeros(len(values))
        by_ridge[held] = held_out(penalty, split.tenths)

        inputs = _for_trees(features, readings, by_ridge)
        boosters = _boosted(inputs, values, features.categorical, folds, seed)
        by_trees = np.concatenate([each.predict(inputs[held]) for each, (_, held) in zip(boosters, folds, strict=True)])
        predictions = {TREES: by_trees, RIDGE: by_ridge[split.held]}
        texts = {each.place for each in readings if each.field.free}
        useless = [each for each in _useless(boosters, inputs, features.places, values, folds) if each not in texts]
        return cls(ridge(penalty, held), boosters), Trial(predictions, useless)

    def predict(self, readings: list[Reading]) -> dict[str, np.ndarray]:
        features = _Features.of(readings)
        by_ridge = _linear(features.ridge, self.coefficients)
        inputs = _for_trees(features, readings, by_ridge)
        by_trees = [each.predict(inputs, num_threads=torch.get_num_threads()) for each in self.boosters]
        return {TREES: np.mean(by_trees, 0), RIDGE: by_ridge}

    def save(self, folder: Path) -> None:
        (folder / _RIDGE_FILE).write_bytes(save({"coefficients": self.coefficients}))
        for number, booster in enumerate(self.boosters, 1):
            (folder / f"trees-{number}.txt").write_bytes(booster.model_to_string().encode())

    @classmethod
    def open(cls, folder: Path, count: int) -> Self:
        texts = [(folder / f"trees-{number + 1}.txt").read_text("utf-8") for number in range(count)]
        if not all("end of parameters" in text for text in texts):  # LightGBM would end the process
            raise ValueError("a file of trees is cut short")
        boosters = [lightgbm.Booster(model_str=text) for text in texts]
        return cls(load_file(folder / _RIDGE_FILE)["coefficients"], boosters)


def _linear(features: sparse.csr_matrix, coefficients: np.ndarray) -> np.ndarray:
    predicted: np.ndarray = features @ coefficients[:-1] + coefficients[-1]
    return predicted


def _for_trees(features: _Features, readings: list[Reading], by_ridge: np.ndarray) -> sparse.csr_matrix:
    has_text = any(each.field.free for each in readings)
    return sparse.hstack([features.trees, by_ridge[:, None]], "csr") if has_text else features.trees


def _boosted(inputs: Any, values: np.ndarray, categorical: list[int], folds: list[Fold], seed: int) -> list[Any]:
    """One model for each fold, all with the variant and the rounds that do best on the held-out rows together."""
    rows, best = len(folds[0][0]), list[tuple[float, list[Any]]]()
    common = _BOOSTING | {"num_leaves": 10 if rows < 1500 else 31, "seed": seed % 2**31}
    common |= {"num_threads": torch.get_num_threads(), "bagging_freq": int(rows >= _LEAST_BAGGED)}
    for variant in _VARIANTS:
        data = lightgbm.Dataset(inputs, values, categorical_feature=categorical)
        stop: Any = [lightgbm.early_stopping(_PATIENCE, verbose=False)]
        found: Any = lightgbm.cv(common | variant, data, _MOST_ROUNDS, folds, callbacks=stop, return_cvbooster=True)
        errors = found["valid l2-mean"]  # up to the best round
        texts = [each.model_to_string(num_iteration=len(errors)) for each in found["cvbooster"].boosters]
        best.append((errors[-1], texts))
    return [lightgbm.Booster(model_str=text) for text in min(best)[1]]


def _useless(boosters: list[Any], inputs: Any, places: np.ndarray, values: np.ndarray, folds: list[Fold]) -> list[int]:
    """In a wide table, the columns whose shuffling costs the trees less than a standard error on held-out rows."""
    if places.max() < _NARROW:
        return []
    growths = []
    for booster, (_, held) in zip(boosters, folds, strict=True):
        dense, own = inputs[held].toarray(), []
        before = np.square(booster.predict(dense) - values[held])
        for place in range(places.max() + 1):
            shuffled, chosen = dense.copy(), np.flatnonzero(places == place)
            shuffled[:, chosen] = np.random.default_rng(place).permutation(dense[:, chosen])
            own.append(np.square(booster.predict(shuffled) - values[held]) - before)
        growths.append(own)
    growth = np.concatenate(growths, 1)
    sureness = growth.mean(1) / (growth.std(1) / growth.shape[1] ** 0.5).clip(1e-30)
    return sorted(int(place) for place in np.argsort(-sureness)[_ALWAYS_READ:] if sureness[place] < 1)
