"""Output folders. One that is in use is never written to, and a file appears whole or not at all."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from numvalue.errors import NumValueError, check_version

PARTIAL = ".partial-"  #: starts the name of what is being written or deleted. Only a kill leaves one behind.


def unused(folder: str | os.PathLike[str], remedy: str = "Choose another --out.") -> Path:
    """`folder`, if it is empty or not there yet."""
    folder = Path(folder)
    if in_use(folder):
        raise NumValueError(f"{folder} is in use, and nothing in it was changed. {remedy}")
    return folder


def in_use(folder: Path) -> bool:
    if not folder.is_dir():
        return folder.exists()
    return any(not path.name.startswith(PARTIAL) for path in folder.iterdir())


def next_free(folder: Path) -> Path:
    """`folder`, or else the first of `folder-2`, `folder-3`, ... that does not exist."""
    names = (folder.with_name(f"{folder.name}-{number}") if number > 1 else folder for number in count(1))
    return next(name for name in names if not name.exists())


@contextmanager
def reserved(folder: Path) -> Iterator[None]:
    """Make `folder`, and keep other runs out of it, where the file system has locks. A kill frees it."""
    folder.mkdir(parents=True, exist_ok=True)
    if sys.platform == "win32":
        yield
        return
    import fcntl

    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            try:
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise NumValueError(
                    f"Another process is still training in {folder}. End it first, or choose another --out."
                ) from None
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)  # forked data workers would hold it on
        os.close(handle)


def partial_path(path: Path) -> Path:
    return path.with_name(PARTIAL + path.name)


@contextmanager
def writing(path: Path) -> Iterator[TextIO]:
    """A text file that takes the place of `path` once it is whole."""
    draft = partial_path(path)
    try:
        with draft.open("w", encoding="utf-8") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with writing(path) as file:
        file.write(json.dumps(content, indent=2) + "\n")


def read_json(path: Path, version: int, problem: str) -> dict[str, Any]:
    """One of our own files, whose format this release knows up to `version`. `problem` follows its name."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found = content["format_version"]
    except (FileNotFoundError, ValueError, TypeError, KeyError):
        raise NumValueError(f"{path} {problem}") from None
    check_version(f"{path}: format_version", found, version)
    return content
