"""Tables in CSV, TSV and Parquet files, read and written in pieces, so that a file may have any length."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from numvalue.data.parquet import import_arrow, is_parquet, open_parquet
from numvalue.data.tables import MissingColumn, column_key, csv_cell, open_table, without_apostrophe
from numvalue.data.text import encoding_of
from numvalue.errors import NumValueError, shorten
from numvalue.folders import drafted
from numvalue.tabular.cells import DECIMAL_COMMA, DECIMAL_POINT, EITHER_MARK, with_decimal_point

Decimal = Literal["point", "comma"]
PIECE = 4096  # rows
_ADD_IT = "Check the spelling, or add what is missing: each of these columns is needed."


class TableFile:
    """A file whose header has `names`, whatever their case. Opening it reads it through, so a fault shows at once."""

    def __init__(self, path: Path, names: Sequence[str], decimal: Decimal | None = None) -> None:
        self.path, self._names, self.delimiter, self.rows = path, names, ",", 0
        signs: dict[re.Pattern[str], str] = {}
        for piece in self.pieces(quiet=False):
            self.rows, self.header = self.rows + len(piece), list(piece.columns)
            if decimal is None:
                _note_marks(piece, signs)
        if not self.rows:
            raise NumValueError(f"{path} has no rows. Add some.")
        self.decimal = decimal or self._decimal(signs)

    def pieces(self, *, quiet: bool = True) -> Iterator[pd.DataFrame]:
        """The rows as they stand in the file. The index names each one's place."""
        if is_parquet(self.path):
            yield from self._parquet_pieces()
            return
        with open_table(self.path, (self._names,), _ADD_IT, quiet=quiet) as (header, self.delimiter, rows):
            while some := list(islice(rows, PIECE)):
                cells = [(row + [""] * len(header))[: len(header)] for _, row in some]
                yield pd.DataFrame(cells, index=[origin for origin, _ in some], columns=header, dtype=object)

    def cells(self, piece: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
        """These columns of a piece, under these names, with points as decimal marks."""
        places = {column_key(name): place for place, name in enumerate(piece.columns)}
        chosen = piece.iloc[:, [places[column_key(name)] for name in names]].set_axis(list(names), axis=1)
        chosen = chosen if is_parquet(self.path) else chosen.map(without_apostrophe)
        return chosen.map(with_decimal_point) if self.decimal == "comma" else chosen

    def _parquet_pieces(self) -> Iterator[pd.DataFrame]:
        done = 0
        with open_parquet(self.path, "tables") as file:
            present = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            if lacking := [name for name in self._names if column_key(name) not in map(column_key, present)]:
                raise MissingColumn(f"{self.path} has no column {' or '.join(map(repr, lacking))}. {_ADD_IT}")
            for batch in file.iter_batches(PIECE, columns=present):
                piece = batch.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                yield piece.set_axis([f"{self.path}, row {done + at}" for at in range(1, len(piece) + 1)])
                done += len(piece)

    def _decimal(self, signs: dict[re.Pattern[str], str]) -> Decimal:
        """Where commas part the fields, one inside a number is for thousands, unless no number shows a point."""
        comma, point, either = (signs.get(each) for each in (DECIMAL_COMMA, DECIMAL_POINT, EITHER_MARK))
        if comma and point:
            problem = f"{comma} has a decimal comma, but {point} has a decimal point."
        elif either and not (comma or point) and self.delimiter == ";":
            problem = f"{either} may have a decimal mark or a mark for thousands."
        else:
            return "comma" if comma else "point"
        raise NumValueError(f"{problem} Say which the file uses: --decimal point or --decimal comma.")


def _note_marks(piece: pd.DataFrame, signs: dict[re.Pattern[str], str]) -> None:
    """For each way of spelling a number, the first cell that shows it."""
    cells = piece.to_numpy(object)
    for pattern in {DECIMAL_COMMA, DECIMAL_POINT, EITHER_MARK} - signs.keys():
        found = (at for at, cell in enumerate(cells.flat) if isinstance(cell, str) and pattern.fullmatch(cell))
        if (at := next(found, None)) is not None:
            signs[pattern] = f"{shorten(cells.flat[at])} ({piece.index[at // cells.shape[1]]})"


@contextmanager
def table_writer(path: Path, like: TableFile) -> Iterator[Callable[[pd.DataFrame], None]]:
    """A function that appends rows. The file appears when it is whole, and is spelled and encoded as `like` is."""
    if path.suffix.lower() in (".xls", ".xlsx", ".ods", ".json", ".jsonl"):
        raise NumValueError(f"Cannot write {path} in that format. End its name in .csv, .tsv or .parquet.")
    with (
        drafted(path, new=True) as draft,
        _parquet_writer(draft) if is_parquet(path) else _text_writer(draft, like) as write,
    ):
        yield write


@contextmanager
def _text_writer(path: Path, like: TableFile) -> Iterator[Callable[[pd.DataFrame], None]]:
    delimiter = "\t" if path.suffix.lower() == ".tsv" else like.delimiter.replace("\t", ",")

    def spelled(cell: Any) -> str:
        if isinstance(cell, float) and like.decimal == "comma":
            return str(cell).replace(".", ",")
        return csv_cell(cell)

    with path.open("w", encoding="utf-8" if is_parquet(like.path) else encoding_of(like.path), newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)

        def write(piece: pd.DataFrame) -> None:
            if not file.tell():
                writer.writerow(map(spelled, piece.columns))
            writer.writerows(map(spelled, row) for row in piece.itertuples(index=False))

        yield write


@contextmanager
def _parquet_writer(path: Path) -> Iterator[Callable[[pd.DataFrame], None]]:
    arrow = import_arrow("tables")
    writers: list[Any] = []

    def write(piece: pd.DataFrame) -> None:
        table = arrow.table([arrow.array(cells) for _, cells in piece.items()], names=list(piece.columns))
        if not writers:
            writers.append(arrow.parquet.ParquetWriter(path, table.schema))
        writers[0].write_table(table)

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()
