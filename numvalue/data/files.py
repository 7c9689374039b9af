"""Read examples from JSON Lines, CSV, Parquet and official NUPA files. Numbers keep their spelling."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import pandas as pd

from numvalue.data.commas import warn_of_examples, warn_of_number_formats
from numvalue.data.example import ASSISTANT, Example, paired
from numvalue.data.nupa.official import from_layout
from numvalue.data.nupa.tasks import TASKS
from numvalue.data.parquet import is_parquet, parquet_records
from numvalue.data.records import JSON_SUFFIXES, json_records
from numvalue.data.tables import CELL_ERRORS, MissingColumn, column_key, open_table
from numvalue.errors import NumValueError, shorten

_NO_CELL = object()  # past the end of a short row
_USUAL = ("prompt", "completion")
_KNOWN = (_USUAL, ("messages",), ("question", "answer"))  # tried in turn, unless other names are asked for
_OTHER_NAMES = "If yours have other names, set prompt_column and completion_column."

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def read(path: Paths, *, prompt_column: str = "prompt", completion_column: str = "completion") -> list[Example]:
    """Every example of a `.jsonl`, `.json`, `.parquet`, `.csv`, `.tsv` or `.txt` file, or of a list of files.

    A `.json` file has the official NUPA layout, or records. A record may also have a `task` and, with a NUPA task, a
    `length`. In place of the usual two columns it may have `messages`, or `question` and `answer`.
    """
    if not (paths := paths_of(path)):
        raise NumValueError("The list of files is empty. Name at least one.")
    return [example for each in paths for example in _read(each, (prompt_column, completion_column))]


def paths_of(named: Paths | None) -> list[Path]:
    return [Path(each) for each in ([named] if isinstance(named, str | os.PathLike) else named or ())]


def name_of(named: Paths | None) -> str:
    """For messages."""
    return " + ".join(map(str, paths_of(named)))


def _read(path: Path, columns: tuple[str, str]) -> list[Example]:
    choices, delimiter = column_choices(columns), ""
    if (suffix := path.suffix.lower()) in (".csv", ".tsv", ".txt"):
        with open_table(path, choices, _OTHER_NAMES) as (header, delimiter, rows):
            examples = [_example(_record(header, row), origin, columns) for origin, row in rows]
    elif is_parquet(path):
        examples = [_example(record, origin, columns) for origin, record in parquet_records(path)]
    elif suffix in JSON_SUFFIXES:
        examples = _from_json(path, columns, [name for names in choices for name in names])
    else:
        raise NumValueError(
            f"{path}: cannot tell the format. Name an uncompressed .jsonl, .json, .csv, .tsv, .txt or .parquet file."
        )
    if not examples:
        raise NumValueError(f"{path} holds no examples. Add rows with a {columns[0]!r} and a {columns[1]!r}.")
    warn_of_number_formats(examples, semicolons=delimiter == ";")
    warn_of_examples(examples)
    return examples


def column_choices(columns: tuple[str, str]) -> Sequence[Sequence[str]]:
    return _KNOWN if columns == _USUAL else (columns,)


def read_table(path: str | os.PathLike[str], columns: Sequence[str]) -> pd.DataFrame:
    """Every cell of a CSV file, as text. The index names each row's file and line.

    `columns` must be in the header, and filled in each row. They get the names as you spell them.
    """
    path, columns = Path(path), (columns,) if isinstance(columns, str) else tuple(columns)
    with open_table(path, (columns,), "Check the names.") as (header, _, rows):
        cells = {origin: (row + [""] * len(header))[: len(header)] for origin, row in rows}
    asked = {column_key(name): name for name in columns}
    header = [asked.get(column_key(name), name) for name in header]
    if not cells:
        raise NumValueError(f"{path} has no rows. Add some below its header.")
    for origin, row in cells.items():
        for name in asked.values():
            if not row[header.index(name)].strip():
                raise NumValueError(f"{origin}: {name!r} is empty. Fill it in, or remove the row.")
    return pd.DataFrame(list(cells.values()), index=list(cells), columns=header)


def _from_json(path: Path, columns: tuple[str, str], names: list[str]) -> list[Example]:
    if not isinstance(content := json_records(path, names), dict):
        return [_example(record, origin, columns) for origin, record in content]
    cells = (each for task in content.values() for each in (task.values() if isinstance(task, dict) else [task]))
    if TASKS.keys() & content.keys() or all(isinstance(each, list) for each in cells):
        return list(from_layout(content, path))
    return [_example(content, str(path), columns)]  # which names the columns that it lacks


def _record(header: list[str], row: list[str]) -> dict[str, Any]:
    return dict(zip(header, chain(row, repeat(_NO_CELL)), strict=False))


def _example(record: Any, origin: str, columns: tuple[str, str]) -> Example:
    if not isinstance(record, dict):
        raise NumValueError(f"{origin}: expected an object with the keys {columns[0]!r} and {columns[1]!r}.")
    fields = {column_key(name): value for name, value in record.items()}
    names: tuple[str, ...] = columns
    if columns == _USUAL and not all(name in fields for name in _USUAL):
        names = max(_KNOWN, key=lambda each: sum(name in fields for name in each) / len(each))
    texts: list[Any] = []
    for column in names:
        if column_key(column) not in fields:
            raise MissingColumn(
                f"{origin}: there is no {column!r}, only {', '.join(map(shorten, list(record)[:20]))}. {_OTHER_NAMES}"
            )
        value = record.get(column, fields[column_key(column)])
        if value is _NO_CELL:
            raise NumValueError(f"{origin}: the row ends before its {column!r}. Fill that in, or remove the row.")
        if isinstance(value, str) and value.strip().casefold() in CELL_ERRORS:
            raise NumValueError(
                f"{origin}: {column!r} is {value.strip()}, the error of a spreadsheet's formula. "
                "Mend that cell, or remove the row."
            )
        if names == ("messages",) and isinstance(value, str):  # a table's cell
            with suppress(json.JSONDecodeError, RecursionError):
                value = json.loads(value, parse_float=str, parse_int=str)
        is_chat = isinstance(value, list) and value and (isinstance(texts[0], list) if texts else True)
        if not (is_chat or (isinstance(value, str) and value.strip())):
            found = "empty" if isinstance(value, str) else shorten(json.dumps(value, default=str))
            raise NumValueError(f"{origin}: {column!r} is {found}. Give it a text or a number, or remove the row.")
        texts.append(value)
    task, length = fields.get("task"), str(fields.get("length")).strip()
    task = task.strip() or None if isinstance(task, str) else None
    if task in TASKS and not length.isdecimal():
        raise NumValueError(f"{origin}: the NUPA task {task} needs a 'length' that is a whole number.")
    details: dict[str, Any] = {"task": task, "length": int(length) if task in TASKS else None, "origin": origin}
    example = paired(*texts, **details) if len(texts) == 2 else Example.from_messages(texts[0], **details)
    if example.turns and fields.get("tools") not in (_NO_CELL, None, "", []):
        raise NumValueError(f"{origin} has tools, but numvalue reads only the messages. Describe them in a turn.")
    for number, (role, content) in enumerate([*example.turns, (ASSISTANT, example.completion)], 1):
        if role != "system" and not content.strip():
            raise NumValueError(f"{origin}: turn {number} is empty. Give it a text, or remove the row.")
    return example
