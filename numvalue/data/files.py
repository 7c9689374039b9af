"""Read examples from JSON Lines, CSV and official NUPA files. Numbers keep their spelling."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from numvalue.data.example import ASSISTANT, Example, paired
from numvalue.data.nupa.official import from_layout
from numvalue.data.nupa.tasks import TASKS
from numvalue.data.tables import MissingColumn, column_key, open_table
from numvalue.errors import NumValueError, shorten

Records = Iterator[tuple[str, Any]]  # each with its place in the file
_USUAL = ("prompt", "completion")
_KNOWN = (_USUAL, ("messages",), ("question", "answer"))  # tried in turn, unless other names are asked for
_OTHER_NAMES = "If yours have other names, set prompt_column and completion_column."


def read(
    path: str | os.PathLike[str], *, prompt_column: str = "prompt", completion_column: str = "completion"
) -> list[Example]:
    """Every example of a `.jsonl`, `.csv`, `.tsv` or `.json` file.

    A `.json` file has the official NUPA layout, or is a list of records. A record may also have a `task`
    and, with a NUPA task, a `length`. In place of the usual two columns it may have `messages`, or `question` and
    `answer`.
    """
    path = Path(path)
    columns = (prompt_column, completion_column)
    suffix = path.suffix.lower()
    if suffix not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv"):
        raise NumValueError(f"{path}: cannot tell the format. Name a file that ends in .jsonl, .csv, .tsv or .json.")
    if suffix != ".json":
        records = _table(path, columns) if suffix in (".csv", ".tsv") else _lines(path)
        examples = [_example(record, origin, columns) for origin, record in records]
    elif isinstance(content := _parse(read_text(path), path, 1), dict):
        examples = list(from_layout(content, path))
    else:
        listed = content if isinstance(content, list) else [content]
        examples = [_example(each, f"{path}, record {number}", columns) for number, each in enumerate(listed, 1)]
    if not examples:
        raise NumValueError(f"{path} holds no examples. Add rows with a {columns[0]!r} and a {columns[1]!r}.")
    return examples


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


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise NumValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise NumValueError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _parse(text: str, path: Path, line: int) -> Any:
    """JSON that starts on `line` of its file, with numbers left as they are spelled."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise NumValueError(f"{path}, from line {line}: the key {shorten(key)} stands twice. Keep one.")
        return record

    try:
        return json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        raise NumValueError(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). Mend the "
            "line. A .jsonl file has one whole object on each line, and a .json file has one value in all."
        ) from None


def _lines(path: Path) -> Records:
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    yield f"{path}, line {number}", _parse(line.removesuffix("\n"), path, number)
    except (OSError, UnicodeDecodeError):
        read_text(path)  # which names the fault and its line
        raise


def _table(path: Path, columns: tuple[str, str]) -> Records:
    with open_table(path, _KNOWN if columns == _USUAL else (columns,), _OTHER_NAMES) as (header, _, rows):
        yield from ((origin, dict(zip(header, row, strict=False))) for origin, row in rows)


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
                f"{origin}: there is no {column!r}, only {', '.join(map(repr, record))}. {_OTHER_NAMES}"
            )
        value = record.get(column, fields[column_key(column)])
        if names == ("messages",) and isinstance(value, str):  # a table's cell
            with suppress(json.JSONDecodeError):
                value = json.loads(value, parse_float=str, parse_int=str)
        is_chat = isinstance(value, list) and value and (isinstance(texts[0], list) if texts else True)
        if not (is_chat or (isinstance(value, str) and value.strip())):
            found = shorten(json.dumps(value))
            raise NumValueError(f"{origin}: {column!r} is {found}. Give it a text or a number, or remove the row.")
        texts.append(value)
    task, length = fields.get("task"), str(fields.get("length")).strip()
    task = task.strip() or None if isinstance(task, str) else None
    if task in TASKS and not length.isdecimal():
        raise NumValueError(f"{origin}: the NUPA task {task} needs a 'length' that is a whole number.")
    details: dict[str, Any] = {"task": task, "length": int(length) if task in TASKS else None, "origin": origin}
    example = paired(*texts, **details) if len(texts) == 2 else Example.from_messages(texts[0], **details)
    if example.turns and fields.get("tools"):
        raise NumValueError(f"{origin} has tools, but numvalue reads only the messages. Describe them in a turn.")
    for number, (role, content) in enumerate([*example.turns, (ASSISTANT, example.completion)], 1):
        if role != "system" and not content.strip():
            raise NumValueError(f"{origin}: turn {number} is empty. Give it a text, or remove the row.")
    return example
