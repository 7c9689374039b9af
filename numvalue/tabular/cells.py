"""What a table's cells say: their texts, and the numbers in them."""

import re
import unicodedata
from contextlib import suppress
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from numvalue.data.tables import CELL_ERRORS
from numvalue.numerals import CURRENCY, ITEMS, plainly

#: Among measurements these stand for a missing one. In a column of words they are words.
MISSING = frozenset(["", "-", "?", "n/a", "na", "nan", "none", "null", "<na>"]) | CELL_ERRORS
_NUMBERS = ITEMS[1]  # it leaves a currency sign in the cell's rest. See `sign_last`
_SIGN_FIRST = re.compile(f"^(.)({CURRENCY})")
_PLAIN = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|[-+]?inf(?:inity)?", re.IGNORECASE)
# Spellings that spreadsheets use, and that the grammar of running text reads otherwise.
_RESPELLED = [
    (re.compile(r"[\uff0c-\uff0e\uff10-\uff19]"), lambda match: unicodedata.normalize("NFKC", match[0])),  # full width
    (re.compile(r"^\((\W?[0-9.,]+)\)$"), r"-\1"),  # an accountant's (12.50)
    (re.compile(r"^([0-9.,]+)-$"), r"-\1"),
    (re.compile(r"^[-−–]([$€£¥₹] ?)"), r"\1-"),
    (re.compile(r"^–(?=[0-9])"), "-"),
    (re.compile(r"(?<=[0-9])['\u2019\u00a0\u202f\u2009](?=[0-9]{3}(?![0-9]))"), ""),
    (
        re.compile(r"^\D{0,2}[0-9]{1,3}(?: [0-9]{3})+(?:\.[0-9]+)?\D*$"),
        lambda match: re.sub(r"(?<=\d) (?=\d)", "", match[0]),
    ),
    (re.compile(r"^\D{0,2}[0-9]{1,2}(?:,[0-9]{2})+,[0-9]{3}(?![0-9])"), lambda lakhs: lakhs[0].replace(",", "")),
]
_AROUND = r"\s*(?:[^\w\s]{{1,2}} ?){{0,2}}(?:{})(?:[eE][-+]?[0-9]+)?[^0-9]{{0,12}}"  # a sign, a currency, a unit
_GROUPED = r"[1-9][0-9]{0,2}[.,][0-9]{3}"
#: Cells that are one number: with a comma that can only be a decimal mark, with such a point, or with a mark in doubt.
DECIMAL_COMMA, DECIMAL_POINT = (
    re.compile(
        _AROUND.format(
            rf"(?!{_GROUPED}(?![0-9.,eE]))(?:[0-9]+|[0-9]{{1,3}}(?:[{other} \u00a0\u202f'][0-9]{{3}})+)[{mark}][0-9]+"
        )
    )
    for mark, other in (",.", ".,")
)
EITHER_MARK = re.compile(_AROUND.format(_GROUPED))
_WITH_COMMA = re.compile(_AROUND.format(r"(?:[0-9]+|[0-9]{1,3}(?:[. \u00a0\u202f'][0-9]{3})+)(?:,[0-9]+)?"))


def with_decimal_point(cell: str) -> str:
    """A cell of a file with decimal commas: `1.234,5 kg` gives `1234.5 kg`."""
    if not isinstance(cell, str) or not _WITH_COMMA.fullmatch(cell):
        return cell
    return re.sub(r"(?<=[0-9])[.,](?=[0-9])", lambda mark: "." * (mark[0] == ","), cell)


def texts_of(column: pd.Series) -> list[str]:
    """Each cell as text, which is empty for a missing one. 7 and 7.0 are the same text."""
    return ["" if missing else _text(cell) for cell, missing in zip(column.tolist(), column.isna(), strict=True)]


def _text(cell: Any) -> str:
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, date) else str(cell).strip()


def split(text: str, most: int) -> tuple[list[float], str]:
    """The first `most` numbers of a cell, and its other words. `74 bhp` gives `[74.0]` and `bhp`."""
    if most and _PLAIN.fullmatch(text):
        return [float(text)], ""
    if most and text.casefold() in MISSING:
        return [], ""
    values: list[float] = []

    def take(match: re.Match[str]) -> str:
        if not match["number"] or len(values) == most:
            return match[0]
        values.append(float(plainly(match[0])))
        return " "

    for pattern, spelling in _RESPELLED if most else ():
        text = pattern.sub(spelling, text)  # type: ignore[call-overload]
    return values, " ".join((_NUMBERS.sub(take, text) if most else text).split())


def sign_last(text: str) -> str:
    """With each minus at its digits: `net -$5` gives `net $-5`."""
    return ITEMS[2].sub(lambda match: _SIGN_FIRST.sub(r"\2\1", match[0]), text)


def with_numbers(text: str, spell: Any) -> str:
    """`text` with `spell(value)` in the place of each number."""
    return _NUMBERS.sub(lambda match: spell(float(plainly(match[0]))) if match["number"] else match[0], text)


def plain_numbers(column: pd.Series) -> np.ndarray | None:
    """The fast way for a column of nothing but numbers and empty cells, which become NaN. None for any other."""
    if column.dtype.kind in "fiu":
        return column.to_numpy(np.float64, na_value=np.nan)
    texts = texts_of(column)
    with suppress(ValueError):
        if all(not text or _PLAIN.fullmatch(text) for text in texts):
            return np.array([float(text or "nan") for text in texts])
    return None
