"""The header and the rows of a spreadsheet's workbook. Numbers, dates and truth values keep their types."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from numvalue.data.tables import TOP, Header, MissingColumn, Table, data_rows, find_header, warn_of_title
from numvalue.errors import NumValueError, explaining, needs_extra


def is_workbook(path: Path) -> bool:
    return path.suffix.lower() in (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(path: Path, names: Sequence[str], remedy: str, *, quiet: bool) -> Table:
    """The one sheet whose header has `names`. No macro or formula is run: a cell has the value that was saved."""
    with needs_extra("A workbook", "tables"):
        from python_calamine import CalamineError, CalamineWorkbook

    with (
        explaining(f"Cannot read {path}:", "Check the path, or save it as CSV.", OSError, CalamineError),
        CalamineWorkbook.from_path(path) as book,
    ):
        sheets = {name: book.get_sheet_by_name(name).to_python(skip_empty_area=False) for name in book.sheet_names}

    def header_of(rows: list[list[Any]]) -> Header:
        lines = [Header([str(_cell(cell)) for cell in row], above) for above, row in enumerate(rows[:TOP])]
        return find_header(lines, path, (names,), remedy, ",".join(lines[0].names) + " " if lines else "")

    headers = {}
    for name, rows in sheets.items():
        with suppress(MissingColumn):
            headers[name] = header_of(rows)
    if len(headers) > 1:
        raise NumValueError(f"{path} has the table on {len(headers)} sheets: {list(headers)}. Save one by itself.")
    name = next(iter(headers or sheets))
    header = headers.get(name) or header_of(sheets[name])  # which says what the first sheet lacks
    if any(cell != "" for row in sheets[name][: header.above] for cell in row) and not quiet:
        warn_of_title(path, header.above)
    numbered = list(enumerate(sheets[name], 1))[header.above + 1 :]
    for number, _ in (each for each in numbered if any(cell != "" for cell in each[1][len(header.names) :])):
        raise NumValueError(f"{path}, row {number} has a cell to the right of the header. Name its column.")
    records = ((f"{path}, row {number}", list(map(_cell, row))) for number, row in numbered)
    return Table(header.names, ",", data_rows(records, header, quiet=quiet, totals=False))


def _cell(cell: Any) -> Any:
    """A workbook holds every number as a float."""
    return int(cell) if isinstance(cell, float) and cell.is_integer() and abs(cell) < 2**53 else cell
