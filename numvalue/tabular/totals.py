"""A spreadsheet's rows of totals, which would be learned as cases."""

import logging
import re

import numpy as np
import pandas as pd

from numvalue.tabular.cells import first_amount, place_of, plain_numbers, respelled, texts_of
from numvalue.tabular.marks import AMOUNT

logger = logging.getLogger(__name__)

_LABEL = re.compile(r"(?:sub-? ?|grand )?totals?(?:[ :].{0,40})?|.{0,40} (?:sub)?total:?|sum:?", re.IGNORECASE)
_LONGEST_BLOCK = 5000  # rows above a subtotal. Without a bound, a common label would take quadratic time
_CLOSE = 1e-3  # the rows may be rounded


def are_totals(table: pd.DataFrame, target: pd.Series) -> np.ndarray:
    """(N,) bool, with a warning. A total is the first or the last row, or says that it is one, and its sums hold."""
    totals, labelled = np.zeros(len(table), bool), set[int]()
    for _, cells in table.items():
        if cells.dtype.kind not in "fiubmM":
            labelled |= {
                at for at, cell in enumerate(cells) if isinstance(cell, str) and _LABEL.fullmatch(cell.strip())
            }
    if len(table) < 4:
        return totals
    rows = sorted({0, len(table) - 1, *labelled})
    amounts = np.array([_amounts(cells, rows) for cells in (target, *(cells for _, cells in table.items()))]).T
    start = 0  # of the rows since the last total
    for at in rows:
        blocks = [amounts[start:at]] * (at - start <= _LONGEST_BLOCK) if at else [amounts[1:]]
        blocks += [amounts[:at][~totals[:at]]] if at in rows[-3:] else []
        if any(_is_sum(amounts[at], block, at in labelled) for block in blocks):
            totals[at], start = True, at + 1
    if totals.any():
        first = place_of(table, int(totals.argmax()))
        logger.warning("%d row(s) hold the totals of others, and are left out. The first is %s.", totals.sum(), first)
    elif len(table) - 1 in labelled:
        logger.warning("%s may be a total, but its sums do not hold, so it is read.", place_of(table, len(table) - 1))
    return totals


def _amounts(cells: pd.Series, rows: list[int]) -> np.ndarray:
    if (plain := plain_numbers(cells)) is not None:
        return plain
    if not any(AMOUNT.fullmatch(respelled(text)) for text in texts_of(cells.iloc[rows])):
        return np.full(len(cells), np.nan)
    return np.array([(first_amount(text)[0] or [np.nan])[0] for text in texts_of(cells)])


def _is_sum(row: np.ndarray, block: np.ndarray, labelled: bool) -> bool:
    """Small numbers add up by chance, so it takes a label, a sum that outgrows many rows, or several exact sums."""
    if not len(block):
        return False
    with np.errstate(over="ignore", invalid="ignore"):
        missed, block = abs(np.nansum(block, 0) - row), np.nan_to_num(block)
        holds = (missed <= _CLOSE * abs(row)) & (row != 0) & np.isfinite(row)
        telling = holds & ((block != 0).sum(0) >= 3)
        outgrows, exact = telling & (abs(row) > abs(block).max(0)), telling & (missed <= 1e-9 * abs(row))
    if not (holds[0] or (np.isnan(row[0]) and holds.any())):  # the target may also be their mean
        return bool(outgrows.sum() >= 2 - labelled and len(block) >= 10)
    every = exact.sum() == np.isfinite(row).sum() > 1 and len(block) >= 10 and abs(row[exact]).max() >= 30
    return bool(labelled or (outgrows.any() and len(block) >= 6) or every)
