"""The header and the rows of a CSV file, whatever its delimiter and encoding. It is read line by line."""

import csv
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from numvalue.data.text import open_text
from numvalue.errors import NumValueError, shorten
from numvalue.folders import writing

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[str, list[str]]]  # each with its place in the file
#: What a spreadsheet saves for a formula that has failed, in lower case.
CELL_ERRORS = frozenset(
    ["#n/a", "#name?", *(f"#{name}!" for name in ("div/0", "null", "num", "ref", "value", "spill", "calc", "error"))]
)
_TOTALS = ("total", "totals", "grand total", "sum")
_DELIMITERS = ",;\t|"
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_SIGNED = re.compile(r"\s*[-+](?:[0-9.,]+(?:[eE][-+]?[0-9]+)?%?|inf)?\s*")


class MissingColumn(NumValueError):
    """The file has other column names than those asked for."""


class Table(NamedTuple):
    header: list[str]
    delimiter: str
    rows: Rows


def csv_cell(cell: object) -> str:
    """A text that a spreadsheet would run as a formula gets an apostrophe in front. A signed number does not."""
    text = "" if cell is None or cell is pd.NA else str(cell)
    return f"'{text}" if _FORMULA.match(text) and not _SIGNED.fullmatch(text) else text


def without_apostrophe(cell: object) -> object:
    """The text that `csv_cell` was given."""
    return cell[1:] if isinstance(cell, str) and cell[:1] == "'" and _FORMULA.match(cell, 1) else cell


def write_table(table: pd.DataFrame, path: str | os.PathLike[str]) -> None:
    """A new CSV file, without the index, in which every text stays text when a spreadsheet opens it."""
    if Path(path).exists():
        raise NumValueError(f"{path} exists, and was not changed. Choose another name.")
    with writing(Path(path), new=True) as file:
        cells = table.astype(object).where(table.notna(), None).map(csv_cell)
        cells.to_csv(file, index=False, header=list(map(csv_cell, table.columns)), lineterminator="\n")


def column_key(name: str) -> str:
    return name.strip().lstrip("\ufeff").casefold()


@contextmanager
def open_table(path: Path, choices: Sequence[Sequence[str]], remedy: str, *, quiet: bool = False) -> Iterator[Table]:
    """The header is the first line that has all the names of one of `choices`, which are tried in turn.

    Unless `quiet`, a line that is not read as data is reported.
    """
    with open_text(path) as file:
        top = [line.removeprefix("\ufeff") for line in islice(file, 20)]
        above, delimiter, header = _header(top, path, choices, remedy)
        if "".join(top[:above]).strip(f"{delimiter} \n") and not quiet:
            logger.warning("%s: the header is on line %d. What stands above it is not data.", path, above + 1)
        csv.field_size_limit(max(csv.field_size_limit(), min(path.stat().st_size, 2**31 - 1)))
        yield Table(header, delimiter, _rows(chain(top[above:], file), above, header, delimiter, path, quiet))


def _quotes_are_text(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV, but most other programs write them as they are."""
    with open_text(path) as file:
        try:
            rows = csv.reader(file, delimiter="\t", strict=True)
            return any("\n" in cell and "\t" in cell for row in rows for cell in row)  # a quote swallowed a row
        except csv.Error:
            return True


def _header(top: list[str], path: Path, choices: Sequence[Sequence[str]], remedy: str) -> tuple[int, str, list[str]]:
    """The lines above it, its delimiter and its names."""
    lines = [
        (above, delimiter, header, [*map(column_key, header)])
        for above, line in enumerate(top)
        for delimiter in _DELIMITERS
        for header in csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)
    ]
    for names in choices:
        for above, delimiter, header, keys in lines:
            if {*map(column_key, names)} <= {*keys}:
                for name in (name for name in names if keys.count(column_key(name)) > 1):
                    raise NumValueError(f"{path}, line {above + 1}: two columns are named {name!r}. Rename one.")
                return above, delimiter, header[: max(at for at, key in enumerate(keys, 1) if key)]
    lacking = ([name for name in choices[0] if column_key(name) not in keys] for *_, keys in lines)
    names = min(lacking, key=len, default=choices[0])
    wanted = f"column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}"
    if not "".join(top).strip():
        raise MissingColumn(f"{path} is empty. Give it a header with the {wanted}, and rows.")
    raise MissingColumn(f"{path}: no header names the {wanted}; line 1 is {shorten(top[0].strip(), 200)}. {remedy}")


def _rows(lines: Iterable[str], above: int, header: list[str], delimiter: str, path: Path, quiet: bool) -> Rows:
    """`lines` begin with the header's."""
    lines = iter(lines)
    padded = f"{delimiter} " in next(lines)  # "a, b": the space is then layout, in the rows too
    quote = None if delimiter == "\t" and _quotes_are_text(path) else '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=padded, strict=True)
    keys, origin, empty = [*map(column_key, header)], f"{path}, line {above + 2}", []
    names, total = set(keys), ""
    try:
        for row in reader:
            row[:1] = [cell.removeprefix("\ufeff") for cell in row[:1]]  # where two files were joined
            if "".join(row[len(header) :]).strip():
                raise NumValueError(
                    f"{origin}: {len(row)} fields, but the header has {len(header)}. "
                    f"Put quotes around each field that holds {delimiter!r}, and double the quotes inside it."
                )
            if not "".join(row).strip():
                empty += [origin] * (len(row) > 1 or len(header) == 1)
            elif column_key(row[0]) not in names or sorted(own := [*map(column_key, row[: len(keys)])]) != sorted(keys):
                total = origin if column_key(row[0]).rstrip(":") in _TOTALS else ""
                yield origin, row
            elif own != keys:
                raise NumValueError(f"{origin} is a second header, with the columns in another order. Match the first.")
            elif not quiet:
                logger.warning("%s repeats the header, and is not read as data.", origin)
            origin = f"{path}, line {above + 2 + reader.line_num}"
    except csv.Error as error:
        raise NumValueError(f"{origin}: not valid CSV ({error}). Close each quote, and double those inside.") from None
    if total and not quiet:
        logger.warning("%s looks like a row of totals, and is read as data. If it is one, remove it.", total)
    if empty and not quiet:
        logger.warning(
            "%d row(s) have no filled cell, and are not read as data. The first is %s.", len(empty), empty[0]
        )
