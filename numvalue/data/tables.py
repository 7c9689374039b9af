"""The header and the rows of a CSV text, whatever its delimiter."""

import csv
import io
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from numvalue.errors import NumValueError, shorten

logger = logging.getLogger(__name__)

Rows = Iterator[tuple[str, list[str]]]  # each with its place in the file
_DELIMITERS = ",;\t|"


class MissingColumn(NumValueError):
    """The file has other column names than those asked for."""


def column_key(name: str) -> str:
    return name.strip().casefold()


def parse_table(text: str, path: Path, choices: Sequence[Sequence[str]], remedy: str) -> tuple[list[str], Rows]:
    """The header is the first line that has all the names of one of `choices`, which are tried in turn."""
    lines = io.StringIO(text).readlines()
    headers = (
        (above, delimiter, header, names)
        for names in choices
        for above, line in enumerate(lines[:20])
        for delimiter in _DELIMITERS
        for header in csv.reader([line[:10_000]], delimiter=delimiter, skipinitialspace=True)
        if {*map(column_key, names)} <= {*map(column_key, header)}
    )
    above, delimiter, header, names = next(headers, (0, "", [], ()))
    if not header:
        wanted = f"column{'s' * (len(choices[0]) > 1)} {' and '.join(map(repr, choices[0]))}"
        if not text.strip():
            raise MissingColumn(f"{path} is empty. Give it a header with the {wanted}, and rows.")
        first = shorten(lines[0].strip(), 80)
        raise MissingColumn(f"{path}: no header names the {wanted}; line 1 is {first}. {remedy}")
    if "".join(lines[:above]).strip(f"{delimiter} \n"):
        logger.warning("%s: the header is on line %d. What stands above it is not read as data.", path, above + 1)
    for column in names:
        if [*map(column_key, header)].count(column_key(column)) > 1:
            raise NumValueError(f"{path}, line {above + 1}: two columns are named {column!r}. Rename one.")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    return header, _rows(lines, above, header, delimiter, path)


def _rows(lines: list[str], above: int, header: list[str], delimiter: str, path: Path) -> Rows:
    padded = f"{delimiter} " in lines[above]  # "a, b": the space is then layout, in the rows too
    reader = csv.reader(lines[above + 1 :], delimiter=delimiter, skipinitialspace=padded, strict=True)
    origin = f"{path}, line {above + 2}"
    try:
        for row in reader:
            if "".join(row[len(header) :]).strip():
                raise NumValueError(
                    f"{origin}: {len(row)} fields, but the header has {len(header)}. "
                    f"Put quotes around a field that holds {delimiter!r}."
                )
            if row == header:
                logger.warning("%s repeats the header, and is not read as data.", origin)
            elif "".join(row).strip():
                yield origin, row
            origin = f"{path}, line {above + 2 + reader.line_num}"
    except csv.Error as error:
        raise NumValueError(f"{origin}: not valid CSV ({error}). Close each quote, and double those inside.") from None
