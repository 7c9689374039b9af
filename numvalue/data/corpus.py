"""Raw text, from files, folders or a `datasets` source. It is read as a stream, so it may have any size.

A *document* is a text file, or one row's text. A long one comes as several *passages*.
"""

import heapq
import io
import logging
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from random import Random
from typing import Any, NamedTuple, TextIO

from numvalue.data.example import check_characters
from numvalue.data.files import Paths, column_choices, name_of, paths_of
from numvalue.data.parquet import is_parquet, open_parquet, parquet_records
from numvalue.data.records import JSON_SUFFIXES, Records, json_records
from numvalue.data.tables import MissingColumn, column_key, open_table
from numvalue.data.text import open_text
from numvalue.errors import NumValueError, explaining, needs_extra, shorten
from numvalue.numerals import DIGITS, OPENING_MARKS

logger = logging.getLogger(__name__)

TEXT = "text"  #: the column's usual name
_PLAIN, _TABLES = (".txt", ".md"), (".csv", ".tsv")
_IN_FOLDERS = (".txt", ".jsonl", ".parquet")
_WHOLE, _PASSAGE = 1 << 14, 1 << 11  # characters: the longest document that is one passage, and a longer one's passages
_ROWS_AT_ONCE = 64
_IN_NUMBERS = f"{DIGITS}{OPENING_MARKS}.,eE+"
_OTHER_NAME = "If yours has another name, give it as data.text_column in a recipe, or as --text-column."


class Passage(NamedTuple):
    text: str
    ends: bool  #: whether its document ends with it
    origin: str


@dataclass(frozen=True)
class Corpus:
    source: Paths | Mapping[str, Any]  #: files and folders, or the arguments of `datasets.load_dataset`
    column: str = TEXT

    def __str__(self) -> str:
        return self.source["path"] if isinstance(self.source, Mapping) else name_of(self.source)

    def passages(self, seed: str | None = None) -> Iterator[Passage]:
        """In order, but that a `seed` shuffles the files. An empty document gives one empty passage."""
        if isinstance(self.source, Mapping):
            yield from self._of_rows(_streamed(self.source))
            return
        groups = map(files_of, paths_of(self.source))
        paths = [(path, len(group) > 1) for group in groups for path in group]
        if seed is not None:
            Random(seed).shuffle(paths)
        for path, among_others in paths:
            if path.suffix.lower() in _PLAIN:
                with open_text(path) as file:  # a lone file is always cut, so that some of it can be held out
                    yield from _cut(file, str(path), _WHOLE if among_others else 0)
            else:
                yield from self._of_rows(_records(path, self.column))

    def _of_rows(self, records: Records) -> Iterator[Passage]:
        for origin, record in records:
            if not isinstance(record, dict):
                raise NumValueError(f"{origin}: expected an object with the key {self.column!r}.")
            text = record[self.column if self.column in record else _named(self.column, record, origin)]
            if not isinstance(text, str | None):
                raise NumValueError(f"{origin}: {self.column!r} is {shorten(str(text))}. Give it one text.")
            check_characters(text := text or "", origin)
            if len(text) <= _WHOLE:
                yield Passage(text, True, origin)
            else:
                yield from _cut(io.StringIO(text, newline=""), origin, 0)


def files_of(path: Path, *, quiet: bool = True) -> list[Path]:
    """The file itself, or those of a folder and its subfolders that hold text. Hidden ones are passed over."""
    if not path.is_dir():
        return [path]
    found = (each for each in path.rglob("*") if not any(part[0] == "." for part in each.relative_to(path).parts))
    files = sorted(filter(Path.is_file, found))
    others = [each for each in files if each.suffix.lower() not in _IN_FOLDERS]
    if len(others) == len(files):
        raise NumValueError(f"{path} has no file that ends in {', '.join(_IN_FOLDERS)}. Add some, or name one file.")
    if others and not quiet:
        logger.warning(
            "%d file(s) are no %s, and are not read: first %s.", len(others), "/".join(_IN_FOLDERS), others[0]
        )
    return [each for each in files if each.suffix.lower() in _IN_FOLDERS]


def holds_text(path: Path, columns: tuple[str, str]) -> bool:
    """Whether `path` is raw text, rather than a table with these `columns` of prompts and completions."""
    suffix, choices = path.suffix.lower(), column_choices(columns)
    if path.is_dir() or suffix == ".md":
        return True
    if suffix == ".txt":
        with open_text(path) as file:
            if len(file.readline(_WHOLE)) == _WHOLE:  # no header, and a corpus may be one line
                return True
    if suffix in (".txt", *_TABLES):
        with suppress(MissingColumn), open_table(path, choices, "", quiet=True):
            return False
        if suffix == ".txt":
            return len(choices) > 1  # whoever names columns of their own means a table
    with suppress(NumValueError):  # the reader of tables explains it
        _, first = next(_records(path, TEXT, all_columns=True), ("", None))
        names = set(map(column_key, first)) if isinstance(first, dict) else set()
        return TEXT in names and not any(column_key(name) in names for each in choices for name in each)
    return False


def first_documents(passages: Iterable[Passage], count: int | None) -> Iterator[Passage]:
    done = 0
    for passage in passages:
        yield passage
        if (done := done + (passage.ends and bool(passage.text))) == count:
            return


def pools(passages: Iterable[Passage], size: int, without: Collection[str] = ()) -> Iterator[list[Passage]]:
    """Runs of about `size` characters, in which each document's passages are joined up to any gap."""
    pool: list[list[Passage]] = []
    count, goes_on = 0, False
    for passage in passages:
        if not passage.text or passage.text in without:
            goes_on = False
            continue
        if count >= size:
            yield _joined(pool)
            pool, count, goes_on = [], 0, False
        if not goes_on:
            pool.append([])
        pool[-1].append(passage)
        count, goes_on = count + len(passage.text), not passage.ends
    if pool:
        yield _joined(pool)


class Survey(NamedTuple):
    characters: int
    empty: int  #: documents
    sample: list[str]  #: distinct passages, in an order that depends on their text alone


def survey(passages: Iterable[Passage], size: int) -> Survey:
    """One pass, which also finds any fault. The sample has about `size` characters."""
    heap: list[tuple[int, str]] = []
    kept: set[str] = set()
    characters = empty = held = 0
    for text, *_ in passages:
        characters, empty = characters + len(text), empty + (not text)
        rank = -zlib.crc32(text.encode())
        if text and (held < size or rank > heap[0][0]) and text not in kept:
            heapq.heappush(heap, (rank, text))
            kept.add(text)
            held += len(text)
            while held - len(heap[0][1]) >= size:
                kept.remove(last := heapq.heappop(heap)[1])
                held -= len(last)
    return Survey(characters, empty, [text for _, text in sorted(heap, reverse=True)])


def _joined(pool: list[list[Passage]]) -> list[Passage]:
    return [Passage("".join(each.text for each in run), run[-1].ends, run[0].origin) for run in pool]


def _cut(file: TextIO, origin: str, whole: int) -> Iterator[Passage]:
    """At the ends of lines, or in a very long line before a number. Up to `whole` characters stay together."""
    text = file.read(max(whole, _PASSAGE))
    while more := file.readline(_PASSAGE):
        text += more
        end = len(text) if text[-1] == "\n" else len(text.rstrip(_IN_NUMBERS)) or len(text) * (len(text) > _WHOLE)
        if not (more := file.read(_PASSAGE)):
            break
        if end:
            yield Passage(text[:end], False, origin)
        text = text[end:] + more
    yield Passage(text, True, origin)


def _records(path: Path, column: str, *, all_columns: bool = False) -> Records:
    if is_parquet(path):
        with open_parquet(path, "datasets") as file:
            names = file.schema_arrow.names
        yield from parquet_records(path, None if all_columns else [_named(column, names, str(path))])
    elif (suffix := path.suffix.lower()) in _TABLES:
        with open_table(path, ((column,),), _OTHER_NAME, quiet=True) as (header, _, rows):
            yield from ((origin, dict(zip(header, row + [""] * len(header), strict=False))) for origin, row in rows)
    elif suffix not in JSON_SUFFIXES:
        raise NumValueError(
            f"{path}: cannot tell the format. Name a folder, or an uncompressed .txt, .jsonl, .csv or .parquet file."
        )
    else:
        found = json_records(path, [column])
        yield from [(f"{path}, record 1", found)] if isinstance(found, dict) else found


def _streamed(arguments: Mapping[str, Any]) -> Records:
    with needs_extra("data.dataset", "datasets"):
        datasets = import_module("datasets")
    name = arguments["path"]
    with explaining(f"Cannot read the dataset {name}:", "Check data.dataset.", Exception):  # it has no base of its own
        # In batches: row by row, a DataLoader's worker would get only its share of the files.
        batches = datasets.load_dataset(**arguments, streaming=True).iter(_ROWS_AT_ONCE)
        rows = (dict(zip(batch, row, strict=True)) for batch in batches for row in zip(*batch.values(), strict=True))
        for number, record in enumerate(rows, 1):
            yield f"{name}, row {number}", record


def _named(column: str, names: Collection[str], origin: str) -> str:
    for name in names:
        if column_key(name) == column_key(column):
            return name
    raise MissingColumn(
        f"{origin}: there is no {column!r}, only {', '.join(map(shorten, list(names)[:20]))}. {_OTHER_NAME}"
    )
