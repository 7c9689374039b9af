"""Parquet files, read piece by piece."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from numvalue.data.records import Records
from numvalue.errors import explaining, needs_extra

_PIECE = 256  # rows, which may be whole documents
_BUFFER = 1 << 20  # without one, a column is read whole


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in (".parquet", ".pq")


def import_arrow(extra: str) -> Any:
    with needs_extra("Parquet", extra):
        import_module("pyarrow.parquet")
        return import_module("pyarrow")


@contextmanager
def open_parquet(path: Path, extra: str) -> Iterator[Any]:
    """A `pyarrow.parquet.ParquetFile`. `extra` is the one to recommend if pyarrow is missing."""
    arrow = import_arrow(extra)
    with (
        explaining(f"Cannot read {path}:", "Check the path and the file.", OSError, arrow.ArrowException),
        arrow.parquet.ParquetFile(path, buffer_size=_BUFFER, pre_buffer=False) as file,
    ):
        yield file


def parquet_records(path: Path, columns: list[str] | None = None) -> Records:
    """Numbers come as text, as they do from JSON."""
    arrow, number = import_arrow("datasets"), 0
    kinds = arrow.types.is_integer, arrow.types.is_floating, arrow.types.is_decimal
    with open_parquet(path, "datasets") as file:
        for piece in file.iter_batches(_PIECE, columns=columns):
            cells = [each.cast("string") if any(kind(each.type) for kind in kinds) else each for each in piece.columns]
            for record in arrow.record_batch(cells, names=piece.schema.names).to_pylist():
                yield f"{path}, row {(number := number + 1)}", record
