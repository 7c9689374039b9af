"""The records of a JSON or JSON Lines file, in the layouts that pandas and other tools write."""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from numvalue.data.tables import column_key
from numvalue.data.text import open_text, read_text
from numvalue.errors import NumValueError, shorten

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
Records = Iterator[tuple[str, Any]]  # each with its place in the file
_PARSED: ContextVar[dict[Path, Any]] = ContextVar("parsed")


class SeveralValues(NumValueError):
    """More follows a whole JSON value, as in JSON Lines."""


def parse_json(text: str, path: Path, line: int = 1) -> Any:
    """JSON that starts on `line` of its file, with numbers left as they are spelled."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        record = dict(pairs)
        if len(record) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise NumValueError(f"{path}, from line {line}: the key {shorten(key)} stands twice. Keep one.")
        return record

    try:
        return json.loads(text, parse_float=str, parse_int=str, object_pairs_hook=without_repeats)
    except RecursionError:
        raise NumValueError(f"{path}, from line {line}: the JSON is nested too deeply. Give flat records.") from None
    except json.JSONDecodeError as error:
        raise (SeveralValues if error.msg == "Extra data" else NumValueError)(
            f"{path}, line {line + error.lineno - 1}, column {error.colno}: not valid JSON ({error.msg}). Mend the "
            "line. A .jsonl file has one whole object on each line, and a .json file has one value in all."
        ) from None


@contextmanager
def parsing_once() -> Iterator[None]:
    """Within this, a `.json` file is parsed only once, however often it is looked into and read."""
    token = _PARSED.set(_PARSED.get({}))
    try:
        yield
    finally:
        _PARSED.reset(token)


def json_records(path: Path, columns: Collection[str]) -> Records | dict[str, Any]:
    """Or the file's one object, if that is no layout of records with some of these `columns`."""
    with open_text(path) as file:
        if path.suffix.lower() != ".json" and not file.read(100).lstrip().startswith("["):
            return json_lines(path)
    parsed = _PARSED.get({})
    try:
        content = parsed[path] = parsed[path] if path in parsed else parse_json(read_text(path), path)
    except SeveralValues:
        return json_lines(path)
    if (records := listed(content, columns, path)) is None:
        return dict(content)
    return ((f"{path}, record {number}", each) for number, each in enumerate(records, 1))


def json_lines(path: Path) -> Records:
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            text = line.removeprefix("\ufeff").rstrip("\n")
            if text and line.strip():
                yield f"{path}, line {number}", parse_json(text, path, number)


def listed(content: Any, columns: Collection[str], path: Path) -> list[Any] | None:
    """The records in a file's one value, if they have some of these `columns`. None for any other object."""
    if not isinstance(content, dict):
        return content if isinstance(content, list) else [content]
    keys, values = set(map(column_key, columns)), list(content.values())

    def is_record(value: Any) -> bool:
        return isinstance(value, dict) and not keys.isdisjoint(map(column_key, value))

    if is_record(content):
        if all(isinstance(column, dict) for column in values):  # {column: {row: cell}}
            index = dict.fromkeys(row for column in values for row in column)
            return [{name: column.get(row) for name, column in content.items()} for row in index]
        if all(isinstance(column, list) and not isinstance(next(iter(column), {}), dict) for column in values):
            return _zipped(list(content), list(zip(*values, strict=False)), values, path)  # {column: [cell]}
        return [content]
    if isinstance(names := content.get("columns"), list) and isinstance(rows := content.get("data"), list):
        return _zipped(list(map(str, names)), rows, [names, *rows], path)
    if values and all(map(is_record, values)):  # {row: record}
        return values
    lists = {key: each for key, each in content.items() if isinstance(each, list) and each and is_record(each[0])}
    if len(lists) > 1:
        raise NumValueError(f"{path} has records under {' and '.join(map(shorten, lists))}. Give each its own file.")
    return next(iter(lists.values()), content["data"] if isinstance(content.get("data"), list) else None)


def _zipped(names: list[str], rows: Any, alike: list[Any], path: Path) -> list[Any]:
    if not all(isinstance(each, list) and len(each) == len(alike[0]) for each in alike):
        raise NumValueError(f"{path}: its lists differ in length, so the cells cannot be matched. Fill the short ones.")
    return [dict(zip(names, row, strict=True)) for row in rows]
