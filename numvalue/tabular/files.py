"""Tables in CSV, TSV and Parquet files, read and written in pieces so that they may have any length; and workbooks."""

import csv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd

from numvalue.data.parquet import import_arrow, is_parquet, open_parquet
from numvalue.data.tables import MissingColumn, column_key, csv_cell, open_table, without_apostrophe
from numvalue.data.text import encoding_of
from numvalue.data.workbooks import is_workbook, read_workbook
from numvalue.errors import NumValueError
from numvalue.folders import drafted
from numvalue.tabular.marks import Mark, Marks

PIECE = 4096  # rows
INDEX = "__index_level_"  #: begins the name under which pandas saves an unnamed index in Parquet
_ADD_IT = "Check the spelling, or add what is missing: each of these columns is needed."


class TableFile:
    """A file whose header has `names`, whatever their case. Opening it reads it through, so a fault shows at once."""

    decimal: Mark = "point"

    def __init__(self, path: Path, names: Sequence[str], amounts: Sequence[str] = ()) -> None:
        """The columns `amounts` tell the decimal mark."""
        self.path, self._names, self.delimiter, self.rows, self.marks = path, names, ",", 0, Marks()
        self.is_text = not (is_parquet(path) or is_workbook(path))
        for piece in self.pieces(quiet=False):
            self.rows, self.header = self.rows + len(piece), list(piece.columns)
            self.marks.note(self.cells(piece, amounts))
        if not self.rows:
            raise NumValueError(f"{path} has no rows. Add some.")

    def settle(self, asked: Mark | None, fitted: Mark | None = None) -> Mark:
        """Set the decimal mark, in which the file's figures are also written back."""
        self.decimal = asked or self.marks.decided(fitted, self.delimiter * self.is_text)
        return self.decimal

    def pieces(self, *, quiet: bool = True) -> Iterator[pd.DataFrame]:
        """The rows as they stand in the file. The index names each one's place."""
        if is_parquet(self.path):
            yield from self._parquet_pieces()
            return
        with (
            open_table(self.path, (self._names,), _ADD_IT, quiet=quiet, totals=False)
            if self.is_text
            else nullcontext(read_workbook(self.path, self._names, _ADD_IT, quiet=quiet))
        ) as (header, self.delimiter, rows):
            while some := list(islice(rows, PIECE)):
                cells = [(row + [""] * len(header))[: len(header)] for _, row in some]
                yield pd.DataFrame(cells, index=[origin for origin, _ in some], columns=header, dtype=object)

    def cells(self, piece: pd.DataFrame, names: Iterable[str]) -> pd.DataFrame:
        """These columns of a piece, under these names."""
        places = {column_key(name): place for place, name in enumerate(piece.columns)}
        chosen = piece.iloc[:, [places[column_key(name)] for name in names]].set_axis(list(names), axis=1)
        return chosen.map(without_apostrophe) if self.is_text else chosen

    def _parquet_pieces(self) -> Iterator[pd.DataFrame]:
        done, arrow = 0, import_arrow("tables")
        with open_parquet(self.path, "tables") as file:
            schema = file.schema_arrow
            if lacking := [name for name in self._names if column_key(name) not in map(column_key, schema.names)]:
                raise MissingColumn(f"{self.path} has no column {' or '.join(map(repr, lacking))}. {_ADD_IT}")
            plain = [each.with_type(arrow.string()) if each.type == "string_view" else each for each in schema]
            # pandas saves an index of even steps as those alone.
            ranges = [
                each for each in (schema.pandas_metadata or {}).get("index_columns", ()) if isinstance(each, dict)
            ]
            for batch in file.iter_batches(PIECE):
                table = arrow.table(batch).cast(arrow.schema(plain))
                piece = table.to_pandas(types_mapper=pd.ArrowDtype, ignore_metadata=True)
                for start, step in {(each["start"], each["step"]) for each in ranges} - {(0, 1)}:
                    piece.insert(0, f"{INDEX}0__", start + step * (done + piece.index), allow_duplicates=True)
                yield piece.set_axis([f"{self.path}, row {done + at}" for at in range(1, len(piece) + 1)])
                done += len(piece)


@contextmanager
def table_writer(path: Path, like: TableFile) -> Iterator[Callable[[pd.DataFrame], None]]:
    """A function that appends rows. The file appears when it is whole, and is spelled and encoded as `like` is."""
    if is_workbook(path) or path.suffix.lower() in (".json", ".jsonl"):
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

    with path.open("w", encoding=encoding_of(like.path) if like.is_text else "utf-8", newline="") as file:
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
        # A workbook's column may hold any types, and a later piece others, so it is written as text.
        columns = [cells.map(str) if cells.dtype == object else cells for _, cells in piece.items()]
        table = arrow.table(list(map(arrow.array, columns)), names=list(piece.columns))
        if not writers:
            writers.append(arrow.parquet.ParquetWriter(path, table.schema))
        writers[0].write_table(table)

    try:
        yield write
    finally:
        for writer in writers:
            writer.close()
