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
from numvalue.tabular.ensemble import Ensemble, Settings
from numvalue.tabular.files import Decimal, TableFile, table_writer
from numvalue.tabular.prompts import Oddities
from numvalue.tabular.target import Transform, target_values

logger = logging.getLogger(__name__)

PLOT_FILE, HELD_OUT_FILE = "predicted-against-true.png", "held-out.csv"
_ADDED = ("prediction", "low", "high")
_LEAST_ROWS = 20


def fit_file(
    path: Path, target: str, out: Path, settings: Settings, holdout: float, ignored: Sequence[str], mark: Decimal | None
) -> dict[str, Any] | None:
    """The scores on the held-out rows, if there are any."""
    from numvalue.tabular import report  # predicting needs no scikit-learn

    unused(out)
    file = TableFile(path, [target, *ignored], mark)
    whole = pd.concat(file.pieces())
    table, cells = file.cells(whole, _features(file, [target, *ignored])), file.cells(whole, [target])[target]
    Transform.of(values := target_values(cells))  # a constant target is refused before any rows are held out
    held = _held_out(table, holdout, settings.random_state, path)
    logger.info("Learning %r from %d rows, and holding out %d.", target, (~held).sum(), held.sum())
    with claimed(out):
        ensemble = Ensemble.fit(table[~held], cells[~held], settings, progress=True, later=table[held])
        storage.save(ensemble, out)
    if not held.any():
        return None
    coverage = _coverage(ensemble)
    ours = ensemble.predict(table[held], coverage, odd := Oddities.none())
    odd.report()
    others = report.baselines(ensemble.facts.columns, table[~held], values[~held], table[held], settings.random_state)
    write_json(out / RESULTS_FILE, results := report.scores(values[held], ours, others, coverage))
    with table_writer(out / HELD_OUT_FILE, file) as write:
        write(_with_added(whole[held], ours[: 3 if coverage else 1]))
    report.draw(values[held], ours.mean, target, out / PLOT_FILE)
    return results


def predict_file(run: Path, path: Path, out: Path, coverage: float, mark: Decimal | None) -> int:
    """The count of rows."""
    if out.exists():
        raise NumValueError(f"{out} exists, and was not changed. Choose another --out.")
    ensemble, odd = storage.open_ensemble(run), Oddities.none()
    ensemble.reach(coverage)
    file = TableFile(path, names := [column.name for column in ensemble.facts.columns], mark)
    if prefix := _prefix(file.header):
        logger.warning("%s has a column of one of our names, so ours begin with %r.", path, prefix)
    out.parent.mkdir(parents=True, exist_ok=True)
    with table_writer(out, file) as write, progress_bar() as bar:
        task = bar.add_task("Predicting", total=file.rows)
        for piece in file.pieces():
            write(_with_added(piece, ensemble.predict(file.cells(piece, names), coverage, odd)))
            bar.advance(task, len(piece))
    odd.report()
    return file.rows


def score_file(run: Path, path: Path | None) -> dict[str, Any]:
    """The scores on a file with the target, or on the rows that the fit held out."""
    from numvalue.tabular import report

    ensemble, odd = storage.open_ensemble(run), Oddities.none()
    if path is None and not (run / HELD_OUT_FILE).exists():
        raise NumValueError(f"{run} has no held-out rows. Name a table with --data.")
    names, target = [column.name for column in ensemble.facts.columns], ensemble.facts.target
    file = TableFile(path or run / HELD_OUT_FILE, [*names, target])
    whole = pd.concat(file.pieces())
    true = target_values(file.cells(whole, [target])[target])
    coverage = _coverage(ensemble)
    ours = ensemble.predict(file.cells(whole, names), coverage, odd)
    odd.report()
    return report.scores(true, ours, {}, coverage)


def _coverage(ensemble: Ensemble) -> float | None:
    """The usual one, unless too few rows were held out to calibrate it."""
    return 0.9 if len(ensemble.facts.scores) >= 9 else None


def _features(file: TableFile, others: Sequence[str]) -> list[str]:
    names = [name.strip() for name in file.header if column_key(name) not in {"", *map(column_key, others)}]
    if unnamed := sum(not name.strip() for name in file.header):
        logger.warning("%s: %d column(s) have no name, as an index has none, and are not read.", file.path, unnamed)
    keys = pd.Index(list(map(column_key, names)))
    for name in keys[keys.duplicated()]:
        raise NumValueError(f"{file.path}: two columns are named {name!r}. Rename one.")
    if not names:
        raise NumValueError(f"{file.path} has no column to learn from. Add some beside the target.")
    return names


def _held_out(table: pd.DataFrame, share: float, seed: int, path: Path) -> np.ndarray:
    """(N,) bool. The copies of a row stay on one side."""
    if not 0 <= share < 1:
        raise NumValueError(f"--holdout is {share}. Give a share from 0 to below 1, such as 0.2.")
    groups, distinct = pd.factorize(pd.Series(list(zip(*(texts_of(cells) for _, cells in table.items()), strict=True))))
    if len(distinct) < _LEAST_ROWS:  # few kinds of row, each many times: new rows will be copies too
        groups, distinct = np.arange(len(table)), table.index
    count = max(round(share * len(distinct)), share > 0)
    held = np.isin(groups, np.random.default_rng(seed).permutation(len(distinct))[:count])
    if share and (~held).sum() < _LEAST_ROWS:
        raise NumValueError(
            f"{path} leaves {(~held).sum()} rows to learn from. Give {_LEAST_ROWS}, or lower --holdout."
        )
    return held


def _with_added(piece: pd.DataFrame, figures: Sequence[np.ndarray]) -> pd.DataFrame:
    prefix = _prefix(piece.columns)
    return piece.assign(**{prefix + name: each for name, each in zip(_ADDED, figures, strict=False)})


def _prefix(header: Iterable[str]) -> str:
    """What keeps the added columns' names apart from the user's."""
    prefix, taken = "", set(map(column_key, header))
    while taken & {prefix + name for name in _ADDED}:
        prefix += "numvalue_"
    return prefix
