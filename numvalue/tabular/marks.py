"""A table's decimal mark. Only its columns of amounts tell it."""

import re
from typing import Any, Literal

import pandas as pd

from numvalue.errors import NumValueError, shorten
from numvalue.tabular.cells import MISSING, place_of

Mark = Literal["point", "comma"]
# Around a number: a sign, a currency, a unit.
_AROUND = r"\s*(?:(?:[^\w\s]{{1,2}}|[A-Z]{{3}}) ?){{0,2}}(?:{})(?:[eE][-+]?[0-9]+)?[^0-9]{{0,12}}"
_GROUPED = r"[1-9][0-9]{{0,2}}[{}][0-9]{{3}}"
_SURE = r"(?![1-9][0-9]{{0,2}}[.,][0-9]{{3}}(?![0-9.,eE]))"
_SURE += r"(?:[0-9]+|[0-9]{{1,3}}(?:[{} \u00a0\u202f'][0-9]{{3}})+)[{}][0-9]+"
AMOUNT = re.compile(_AROUND.format(r"[0-9][0-9.,'\u00a0\u202f ]*+"))
#: Amounts whose comma can only be a decimal mark, and those with such a point.
DECIMAL_COMMA, _DECIMAL_POINT = (re.compile(_AROUND.format(_SURE.format(*marks))) for marks in (".,", ",."))
_SOME_COMMA, _SOME_POINT = (re.compile(_AROUND.format(_GROUPED.format(mark))) for mark in ",.")  # as in `4,375`
_WITH_COMMA = re.compile(_AROUND.format(r"(?:[0-9]+|[0-9]{1,3}(?:[. \u00a0\u202f'][0-9]{3})+)(?:,[0-9]+)?"))
_LIST = re.compile(r"[0-9],[0-9]{1,2},[0-9]{1,2}(?![0-9,])")
_SAY_WHICH = "Write all alike, or give numvalue fit and predict --decimal point or --decimal comma."


class Marks:
    """For each way of spelling an amount, the first cell that shows it."""

    def __init__(self, *tables: pd.DataFrame) -> None:
        self._first: dict[re.Pattern[str], str] = {}
        for table in tables:
            self.note(table)

    def note(self, table: pd.DataFrame) -> None:
        for _, column in table.items():
            cells = [] if column.dtype.kind in "fiubmM" or column.dtype == "category" else column.tolist()
            texts = dict.fromkeys(cell for cell in cells if isinstance(cell, str) and cell.casefold() not in MISSING)
            amounts = list(filter(AMOUNT.fullmatch, texts))
            if 2 * len(amounts) < len(texts) or any(map(_LIST.search, amounts)):
                continue
            for pattern in {DECIMAL_COMMA, _DECIMAL_POINT, _SOME_COMMA, _SOME_POINT} - self._first.keys():
                if text := next(filter(pattern.fullmatch, amounts), None):
                    at = next(at for at, cell in enumerate(cells) if cell is text)
                    self._first[pattern] = f"{shorten(text)} ({place_of(column, at)})"

    def decided(self, fitted: Mark | None = None, delimiter: str = "") -> Mark:
        """Where the cells leave a doubt, the mark of the fit holds, unless the file's delimiter speaks against it."""
        comma, point, some_comma, some_point = map(
            self._first.get, (DECIMAL_COMMA, _DECIMAL_POINT, _SOME_COMMA, _SOME_POINT)
        )
        if comma and point:
            raise NumValueError(f"{comma} has a decimal comma, but {point} has a decimal point. {_SAY_WHICH}")
        if comma or point:
            return "comma" if comma else "point"
        semicolons = delimiter == ";"
        if fitted == "comma":
            doubt = None if semicolons else some_point or (some_comma if delimiter == "," else None)
        else:
            doubt = some_comma or some_point if semicolons else None
        if doubt:
            raise NumValueError(f"{doubt} may have a decimal mark or a mark for thousands. {_SAY_WHICH}")
        return "comma" if fitted == "comma" and (semicolons or some_comma) else "point"


def with_points(table: pd.DataFrame, mark: Mark) -> pd.DataFrame:
    """With decimal commas, `1.234,5 kg` gives `1234.5 kg`."""
    if mark == "point":
        return table
    return pd.concat([column_with_points(cells, mark) for _, cells in table.items()], axis=1)


def column_with_points(cells: pd.Series, mark: Mark) -> pd.Series:
    if mark == "point" or cells.dtype.kind not in "OU" or cells.dtype == "category":
        return cells
    return pd.Series(list(map(_with_point, cells)), cells.index, object, cells.name)


def _with_point(cell: Any) -> Any:
    if not isinstance(cell, str) or not _WITH_COMMA.fullmatch(cell):
        return cell
    return re.sub(r"(?<=[0-9])[.,](?=[0-9])", lambda mark: "." * (mark[0] == ","), cell)
