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
_MISSING_TO_PANDAS = frozenset(
    "#N/A|#N/A N/A|#NA|-1.#IND|-1.#QNAN|-NaN|-nan|1.#IND|1.#QNAN|<NA>|N/A|NA|NULL|NaN|None|n/a|nan|null".split("|")  # noqa: SIM905
)
_NUMBERS = ITEMS[1]  # it leaves a currency sign in the cell's rest. See `sign_last`
_SIGN_FIRST = re.compile(f"^(.)({CURRENCY})")
PLAIN = re.compile(r"[-+]?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?|[-+]?inf(?:inity)?", re.IGNORECASE)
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
_CURRENCY_NAME = rf"(?:[A-Z]{{0,2}}{CURRENCY}|[A-Z]{{3}}) ?"
_AMOUNT = r"[0-9][0-9.,'\u2019\u00a0\u202f ]*(?<=[0-9])"
# Further ways to write a negative amount, as in `€(640.00)`, `(640.00 €)`, `€640.00-` and `-EUR 640.00`.
_NEGATIVE = [
    re.compile(rf"(?P<before>{_CURRENCY_NAME})?{form}(?P<after> ?(?:%|{_CURRENCY_NAME}))?")
    for form in (rf"\( ?(?P<amount>{_AMOUNT}) ?\)", rf"(?P<amount>{_AMOUNT})[-−]")
] + [
    re.compile(rf"{first}(?P<before>{_CURRENCY_NAME})?(?P<amount>{_AMOUNT})(?P<after> ?(?:%|{_CURRENCY_NAME}))?{last}")
    for first, last in ((r"\(", r"\)"), ("[-−–] ?", ""))
]
_HARD_SPACE = re.compile(r"(?<![0-9])[\u00a0\u202f]|[\u00a0\u202f](?![0-9])")  # between digits it marks thousands
_ARABIC_MARKS = str.maketrans("\u066b\u066c\u066a", ".,%")


def place_of(rows: pd.DataFrame | pd.Series, at: int) -> str:
    """A row's name in a message. One from a file has its place there as its label."""
    label = rows.index[at]
    from_file = isinstance(label, str) and label.rpartition(" ")[0].endswith((", line", ", row"))
    return str(label) if from_file else f"Row {label}"


def texts_of(column: pd.Series) -> list[str]:
    """Each cell as text, which is empty for a missing one. 7 and 7.0 are the same text."""
    return ["" if missing else _text(cell) for cell, missing in zip(column.tolist(), column.isna(), strict=True)]


def _text(cell: Any) -> str:
    if isinstance(cell, float | np.floating):
        return str(cell).removesuffix(".0")
    return str(cell).removesuffix(" 00:00:00") if isinstance(cell, date) else str(cell).strip()


def cleaned(text: str) -> str:
    """With accents composed and plain spaces. Empty if pandas would take it for missing, as a file's frame does."""
    return "" if text in _MISSING_TO_PANDAS else _HARD_SPACE.sub(" ", unicodedata.normalize("NFC", text))


def respelled(text: str) -> str:
    """An amount with the digits 0 to 9, and with its minus at them: `€(٦٤٠)` gives `€-640`."""
    if not text.isascii():
        text = re.sub(r"\d", lambda digit: str(unicodedata.decimal(digit[0])), text).translate(_ARABIC_MARKS)
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _NEGATIVE)), None)
    return match.expand(r"\g<before>-\g<amount>\g<after>") if match else text


def split(text: str, most: int) -> tuple[list[float], str]:
    """The first `most` numbers of a cell, and its other words. `74 bhp` gives `[74.0]` and `bhp`."""
    if most and PLAIN.fullmatch(text):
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


def first_amount(text: str) -> tuple[list[float], str]:
    """`split` for one number, however its minus is written."""
    return split(respelled(sign_last(text)), 1)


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
        if all(not text or PLAIN.fullmatch(text) for text in texts):
            return np.array([float(text or "nan") for text in texts])
    return None
