"""From a file to a fitted folder, and from a folder and a file to predictions."""

import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from numvalue.console import progress_bar
from numvalue.data.tables import column_key
from numvalue.errors import NumValueError
from numvalue.eval.report import RESULTS_FILE
from numvalue.folders import claimed, unused, write_json
from numvalue.tabular import storage
from numvalue.tabular.cells import texts_of
from numvalue.tabular.columns import Oddities
from numvalue.tabular.ensemble import Ensemble
from numvalue.tabular.facts import Settings
from numvalue.tabular.files import INDEX, TableFile, table_writer
from numvalue.tabular.marks import Mark, with_points
from numvalue.tabular.networks import Prediction
from numvalue.tabular.splits import shuffled_groups
from numvalue.tabular.target import Transform, target_values
from numvalue.tabular.totals import are_totals

logger = logging.getLogger(__name__)

PLOT_FILE, IMPORTANCES_FILE, HELD_OUT_FILE = "predicted-against-true.png", "importances.png", "held-out.csv"
_ADDED = ("prediction", "low", "high")
_LEAST_ROWS = 20
_DIGITS = 4  # of an interval's width, to which its row is written


def fit_file(
    path: Path, target: str, out: Path, settings: Settings, holdout: float, ignored: Sequence[str], mark: Mark | None
) -> dict[str, Any]:
    """The importances, and the scores on the held-out rows if there are any."""
    from numvalue.tabular import report  # predicting needs no plots

    unused(out)
    if not 0 <= holdout < 1:
        raise NumValueError(f"--holdout is {holdout}. Give a share from 0 to below 1, such as 0.2.")
    file = TableFile(path, [target, *ignored])
    whole = file.cells(pd.concat(file.pieces()), [*_features(file, [target, *ignored]), target])
    file.marks.note(whole)
    table, cells = _cases(with_points(whole, file.settle(mark)))
    Transform.of(values := target_values(cells))  # a constant target is refused before any rows are held out
    held = _held_out(table, values, holdout, settings.random_state, path)
    logger.info("Learning %r from %d rows, and holding out %d.", target, (~held).sum(), held.sum())
    order = np.argsort(held, kind="stable")
    with claimed(out):
        ensemble = Ensemble.fit(table.iloc[order], cells.iloc[order], settings, progress=True, tested=held.sum())
        ensemble.facts.decimal = file.decimal
        storage.save(ensemble, out)
    results = {"importances": report.importances(ensemble.facts)}
    report.draw_importances(results["importances"], target, out / IMPORTANCES_FILE)
    if not held.any():
        return results
    coverage = _coverage(ensemble)
    ours = ensemble.predict(table[held], coverage, Oddities.none())
    others = {**ensemble.parts(table[held]), "mean": np.full(held.sum(), values[~held].mean())}
    results = report.scores(values[held], ours, others, coverage, ensemble.facts.weights) | results
    write_json(out / RESULTS_FILE, results)
    with table_writer(out / HELD_OUT_FILE, file) as write:
        write(_with_added(whole.loc[table.index[held]], ours[: 3 if coverage else 1]))
    report.draw(values[held], ours.mean, target, out / PLOT_FILE)
    return results


def predict_file(run: Path, path: Path, out: Path, coverage: float, mark: Mark | None) -> int:
    """The count of rows."""
    if out.exists():
        raise NumValueError(f"{out} exists, and was not changed. Choose another --out.")
    ensemble, odd = storage.open_ensemble(run), Oddities.none()
    ensemble.score_for(coverage)
    file = TableFile(path, names := [column.name for column in ensemble.facts.columns], ensemble.facts.amounts)
    mark = file.settle(mark, ensemble.facts.decimal)
    if prefix := _prefix(file.header):
        logger.warning("%s has a column of one of our names, so ours begin with %r.", path, prefix)
    out.parent.mkdir(parents=True, exist_ok=True)
    with table_writer(out, file) as write, progress_bar() as bar:
        task = bar.add_task("Predicting", total=file.rows)
        for piece in file.pieces():
            found = ensemble.predict(with_points(file.cells(piece, names), mark), coverage, odd)
            write(_with_added(piece, _rounded(found)))
            bar.advance(task, len(piece))
    odd.report()
    return file.rows


def score_file(run: Path, path: Path | None) -> dict[str, Any]:
    """The scores on a file with the target, or on the rows that the fit held out."""
    from numvalue.tabular import report

    ensemble, odd = storage.open_ensemble(run), Oddities.none()
    if path is None and not (run / HELD_OUT_FILE).exists():
        raise NumValueError(f"{run} has no held-out rows. Name a table with --data.")
    facts = ensemble.facts
    names = [*(column.name for column in facts.columns), facts.target]
    file = TableFile(path or run / HELD_OUT_FILE, names, [*facts.amounts, facts.target])
    mark = file.settle(None if path else facts.decimal, facts.decimal)
    table, cells = _cases(with_points(file.cells(pd.concat(file.pieces()), names), mark))
    true, coverage = target_values(cells), _coverage(ensemble)
    ours = ensemble.predict(table, coverage, odd)
    odd.report()
    return report.scores(true, ours, {}, coverage, {})


def _cases(whole: pd.DataFrame) -> tuple[pd.DataFrame, pd.Series]:
    """The rows that are no totals: their other columns, and the last, which is the target."""
    kept = whole[~are_totals(whole.iloc[:, :-1], whole.iloc[:, -1])]
    return kept.iloc[:, :-1], kept.iloc[:, -1]


def _coverage(ensemble: Ensemble) -> float | None:
    """The usual one, unless too few rows were held out to calibrate it."""
    return 0.9 if len(ensemble.facts.scores) >= 9 else None


def _features(file: TableFile, others: Sequence[str]) -> list[str]:
    named = [name for name in file.header if not name.startswith(INDEX)]
    names = [name.strip() for name in named if column_key(name) not in {"", *map(column_key, others)}]
    if unnamed := sum(not name.strip() for name in file.header):
        logger.warning("%s: %d column(s) have no name, as an index has none, and are not read.", file.path, unnamed)
    keys = pd.Index(list(map(column_key, names)))
    for name in keys[keys.duplicated()]:
        raise NumValueError(f"{file.path}: two columns are named {name!r}. Rename one.")
    if not names:
        raise NumValueError(f"{file.path} has no column to learn from. Add some beside the target.")
    return names


def _held_out(table: pd.DataFrame, values: np.ndarray, share: float, seed: int, path: Path) -> np.ndarray:
    """(N,) bool."""
    groups = shuffled_groups([np.array(texts_of(cells), object) for _, cells in table.items()], values, seed + 1)
    held: np.ndarray = groups < max(round(share * (groups.max() + 1)), share > 0)
    if share and (~held).sum() < _LEAST_ROWS:
        raise NumValueError(
            f"{path} leaves {(~held).sum()} rows to learn from. Give {_LEAST_ROWS}, or lower --holdout."
        )
    return held


def _rounded(found: Prediction) -> list[np.ndarray]:
    """Further digits would mean nothing beside the interval."""
    sizes = np.where(found.high > found.low, found.high - found.low, abs(found.mean) + (found.mean == 0))
    places = (_DIGITS - 1 - np.floor(np.log10(sizes.clip(1e-300, 1e300)))).astype(int).tolist()
    return [np.array([round(*pair) + 0.0 for pair in zip(each.tolist(), places, strict=True)]) for each in found]


def _with_added(piece: pd.DataFrame, figures: Sequence[np.ndarray]) -> pd.DataFrame:
    prefix = _prefix(piece.columns)
    return piece.assign(**{prefix + name: each for name, each in zip(_ADDED, figures, strict=False)})


def _prefix(header: Iterable[str]) -> str:
    """What keeps the added columns' names apart from the user's."""
    prefix, taken = "", set(map(column_key, header))
    while taken & {prefix + name for name in _ADDED}:
        prefix += "numvalue_"
    return prefix
