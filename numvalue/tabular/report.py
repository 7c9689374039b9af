"""How a fit did on held-out rows, beside simple baselines that learned from the same rows."""

import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rich import box
from rich.table import Table
from scipy import sparse

from numvalue.errors import needs_extra
from numvalue.eval.plots import drawing
from numvalue.eval.quantities import NUMERIC, numeric_metrics
from numvalue.tabular.columns import Column
from numvalue.tabular.ensemble import Prediction

with needs_extra("numvalue fit", "tables"):
    from sklearn.ensemble import HistGradientBoostingRegressor
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.impute import SimpleImputer
    from sklearn.linear_model import Ridge
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

OURS = "numvalue"
_TREE_TERMS, _TREE_CATEGORIES = 500, 255
_PENALTIES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 100, 1000)
_MOST_POINTS = 5000


def baselines(
    columns: list[Column], train: pd.DataFrame, values: np.ndarray, test: pd.DataFrame, seed: int
) -> dict[str, np.ndarray]:
    """Their predictions for `test`. They get the measurements and categories that we read, and TF-IDF of free text."""
    count, linear, dense, categorical = len(train), [], [], []
    for column in columns:
        measured, rests = column.read(pd.concat([train[column.name], test[column.name]]))
        measured = measured.clip(-1e100, 1e100)[:, ~np.isnan(measured[:count]).all(0)]
        if measured.shape[1]:
            scaler = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
            linear.append(scaler.fit(measured[:count]).transform(measured))
            dense.append(measured)
        if column.categories is not None:
            cells = np.array(rests, object)[:, None]
            linear.append(OneHotEncoder(handle_unknown="ignore").fit(cells[:count]).transform(cells))
            options = {"handle_unknown": "use_encoded_value", "unknown_value": np.nan}
            categorical.append(sum(each.shape[1] for each in dense))
            dense.append(OrdinalEncoder(**options, max_categories=_TREE_CATEGORIES).fit(cells[:count]).transform(cells))
        elif any(rests[:count]):
            words = {"ngram_range": (1, 2), "token_pattern": r"\w+|\S"}
            kind = words if column.in_text else {"analyzer": "char", "ngram_range": (1, 3), "lowercase": False}
            # Without scaling to unit length, a code's counts still tell its size.
            terms = TfidfVectorizer(**kind, norm="l2" if column.in_text else None, use_idf=bool(column.in_text))
            linear.append(found := terms.fit(rests[:count]).transform(rests))
            dense.append(found[:, np.argsort(-found[:count].getnnz(0), kind="stable")[:_TREE_TERMS]].toarray())
    center, spread = values.mean(), np.ptp(values)
    standard, features = (values - center) / spread, sparse.hstack(list(map(sparse.csr_matrix, linear)), "csr")
    trees = HistGradientBoostingRegressor(
        max_iter=500, learning_rate=0.06, early_stopping=True, categorical_features=categorical, random_state=seed
    )
    return {
        "mean": np.full(len(test), center),
        "ridge": center + spread * _ridge(features[:count], standard, seed).predict(features[count:]),
        "boosted trees": trees.fit(np.hstack(dense)[:count], values).predict(np.hstack(dense)[count:]),
    }


def _ridge(features: Any, values: np.ndarray, seed: int) -> Any:
    """With the penalty that does best on a fifth of the rows."""
    held, rest = np.split(np.random.default_rng(seed).permutation(len(values)), [max(len(values) // 5, 1)])

    def error(penalty: float) -> float:
        missed = Ridge(penalty).fit(features[rest], values[rest]).predict(features[held]) - values[held]
        return float(missed @ missed)

    with warnings.catch_warnings(action="ignore"):  # of slow convergence, at a penalty that then loses
        return Ridge(min(_PENALTIES, key=error)).fit(features, values)


def scores(true: np.ndarray, ours: Prediction, others: dict[str, np.ndarray], coverage: float | None) -> dict[str, Any]:
    found = {name: numeric_metrics(true, each) for name, each in {OURS: ours.mean, **others}.items()}
    if coverage is not None:
        covered = float(((ours.low <= true) & (true <= ours.high)).mean())
        found[OURS] |= {"interval": coverage, "coverage": covered, "width": float((ours.high - ours.low).mean())}
    return {"format_version": 1, "items": len(true), "methods": found}


def table(results: dict[str, Any]) -> Table:
    ours = results["methods"][OURS]
    rows = "held-out rows" if len(results["methods"]) > 1 else "rows"  # without baselines, they may be any
    grid = Table(title=f"On {results['items']:,} {rows}", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 2))
    grid.add_column("")
    covers = [f"Coverage of {ours['interval']:.0%}"] if "coverage" in ours else []
    for title in (*(title for title, _ in NUMERIC.values()), *covers):
        grid.add_column(title, justify="right")
    for name, own in results["methods"].items():
        cells = [f"{own[key]:z.3f}" if higher else _figure(own[key]) for key, (_, higher) in NUMERIC.items()]
        grid.add_row(name, *cells, *([f"{own['coverage']:.1%}"] if "coverage" in own else []))
    return grid


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= value < 1e12 else f"{value:.4g}"


def draw(true: np.ndarray, predicted: np.ndarray, target: str, path: Path) -> None:
    shown = np.random.default_rng(0).permutation(len(true))[:_MOST_POINTS]
    with drawing(path) as axes:
        axes.plot(true[shown], predicted[shown], ".", markersize=4, alpha=0.4)
        axes.axline((true[0], true[0]), slope=1, color="gray", linewidth=1)
        title = "Held-out rows" + f", {len(shown):,} of {len(true):,}" * (len(shown) < len(true))
        axes.set(xlabel=f"True {target}", ylabel="Predicted", title=title)
