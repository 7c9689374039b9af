"""The header and the rows of a CSV file, whatever its delimiter and encoding. It is read line by line."""

import csv
import logging
import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from numvalue.data.text import open_text
from numvalue.errors import NumValueError, shorten
from numvalue.folders import writing

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[str, list[Any]]]  # each with its place in the file
#: What a spreadsheet saves for a formula that has failed, in lower case.
CELL_ERRORS = frozenset(
    ["#n/a", "#name?", *(f"#{name}!" for name in ("div/0", "null", "num", "ref", "value", "spill", "calc", "error"))]
)
TOP = 20  #: lines, among which the header must be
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


class Header(NamedTuple):
    names: list[str]
    above: int  #: the lines before it
    delimiter: str = ","
    lines: int = 1  #: its own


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
    return unicodedata.normalize("NFC", " ".join(name.lstrip("\ufeff").split())).casefold()


@contextmanager
def open_table(
    path: Path, choices: Sequence[Sequence[str]], remedy: str, *, quiet: bool = False, totals: bool = True
) -> Iterator[Table]:
    """The header is a line near the top that has all the names of one of `choices`, which are tried in turn.

    Unless `quiet`, a line that is not read as data is reported, and with `totals` a last row that is labelled a total.
    """
    with open_text(path) as file:
        top = [line.removeprefix("\ufeff") for line in islice(file, TOP)]
        found = find_header(list(_headers(top)), path, choices, remedy, top[0] if "".join(top).strip() else "")
        if "".join(top[: found.above]).strip(f"{found.delimiter} \n") and not quiet:
            warn_of_title(path, found.above)
        csv.field_size_limit(max(csv.field_size_limit(), min(path.stat().st_size, 2**31 - 1)))
        records = _records(chain(top[found.above :], file), found, path)
        yield Table(found.names, found.delimiter, data_rows(records, found, quiet=quiet, totals=totals))


def warn_of_title(path: Path, above: int) -> None:
    logger.warning("%s: the header is on line %d. What stands above it is not data.", path, above + 1)


def _quotes_are_text(path: Path) -> bool:
    """Spreadsheets quote the cells of a TSV file as in CSV, but most other programs write them as they are."""
    with open_text(path) as file:
        try:
            rows = csv.reader(file, delimiter="\t", strict=True)
            return any("\n" in cell and "\t" in cell for row in rows for cell in row)  # a quote swallowed a row
        except csv.Error:
            return True


def _headers(top: list[str]) -> Iterator[Header]:
    """Each line under each delimiter. A name in quotes may go on in the next lines."""
    lines = [line[:100_000] for line in top]
    for above, delimiter in product(range(len(top)), _DELIMITERS):
        form: Any = {"delimiter": delimiter, "skipinitialspace": True}
        try:
            names = next(reader := csv.reader(lines[above:], strict=True, **form))
        except csv.Error:  # a quote that is text
            names = next(reader := csv.reader([lines[above]], **form))
        yield Header(names, above, delimiter, reader.line_num)


def find_header(lines: list[Header], path: Path, choices: Sequence[Sequence[str]], remedy: str, first: str) -> Header:
    """The first line that has the names. If it has no other word, it may be a title, and a line with more wins."""
    keyed = [(line, [*map(column_key, line.names)]) for line in lines]
    for names in choices:
        if having := [(line, keys) for line, keys in keyed if {*map(column_key, names)} <= {*keys}]:
            line, keys = having[0]
            if len(names) == 1 and sum(any(map(str.isalpha, key)) for key in keys) == 1:
                line, keys = max(having, key=lambda each: sum(map(bool, each[1])))
            for name in (name for name in names if keys.count(column_key(name)) > 1):
                raise NumValueError(f"{path}, line {line.above + 1}: two columns are named {name!r}. Rename one.")
            return line._replace(names=line.names[: max(at for at, key in enumerate(keys, 1) if key)])
    lacking = ([name for name in choices[0] if column_key(name) not in keys] for _, keys in keyed)
    names = min(lacking, key=len, default=choices[0])
    wanted = f"column{'s' * (len(names) > 1)} {' and '.join(map(repr, names))}"
    if not first:
        raise MissingColumn(f"{path} is empty. Give it a header with the {wanted}, and rows.")
    raise MissingColumn(f"{path}: no header names the {wanted}; line 1 is {shorten(first.strip(), 200)}. {remedy}")


def _records(lines: Iterator[str], header: Header, path: Path) -> Rows:
    """`lines` begin with the header's."""
    delimiter, above = header.delimiter, header.above + header.lines
    padded = f"{delimiter} " in "".join(islice(lines, header.lines))  # "a, b": the space is then layout in the rows too
    quote = None if delimiter == "\t" and _quotes_are_text(path) else '"'
    reader = csv.reader(lines, delimiter=delimiter, quotechar=quote, skipinitialspace=padded, strict=True)
    origin = f"{path}, line {above + 1}"
    try:
        for row in reader:
            row[:1] = [cell.removeprefix("\ufeff") for cell in row[:1]]  # where two files were joined
            if "".join(row[len(header.names) :]).strip():
                raise NumValueError(
                    f"{origin}: {len(row)} fields, but the header has {len(header.names)}. "
                    f"Put quotes around each field that holds {delimiter!r}, and double the quotes inside it."
                )
            yield origin, row
            origin = f"{path}, line {above + 1 + reader.line_num}"
    except csv.Error as error:
        raise NumValueError(f"{origin}: not valid CSV ({error}). Close each quote, and double those inside.") from None


def data_rows(records: Rows, header: Header, *, quiet: bool, totals: bool) -> Rows:
    """Without the empty rows, and without repeats of the header."""
    keys, empty, total = [*map(column_key, header.names)], [], ""
    for origin, row in records:
        first = column_key(str(row[0])) if row else ""
        if not first and not "".join(map(str, row)).strip():
            empty += [origin] * (len(row) > 1 or len(keys) == 1)
        elif first not in keys or sorted(own := [column_key(str(cell)) for cell in row[: len(keys)]]) != sorted(keys):
            total = origin if totals and first.rstrip(":") in _TOTALS else ""
            yield origin, row
        elif own != keys:
            raise NumValueError(f"{origin} is a second header, with the columns in another order. Match the first.")
        elif not quiet:
            logger.warning("%s repeats the header, and is not read as data.", origin)
    if total and not quiet:
        logger.warning("%s looks like a row of totals, and is read as data. If it is one, remove it.", total)
    if empty and not quiet:
        logger.warning(
            "%d row(s) have no filled cell, and are not read as data. The first is %s.", len(empty), empty[0]
        )
