"""Output folders. One that is in use is never written to, and a file appears whole or not at all."""

import errno
import json
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from numvalue.errors import NumValueError, check_version

PARTIAL = ".partial-"  #: starts the name of what is being written or deleted. Only a kill leaves one behind.
_FULL_DISK = (*map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), "file write failed", "unexpected pos ")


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
    return next(name for name in names if not os.path.lexists(name))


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
                    f"Another process is still writing to {folder}. End it first, or choose another --out."
                ) from None
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_UN)  # forked data workers would hold it on
        os.close(handle)


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """`reserved`, for a folder that must be unused: another process may have filled it since that was checked."""
    with reserved(folder):
        unused(folder)
        yield


def new_folder(folder: Path) -> Path:
    """Make the `next_free` one. No other process gets the same."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with suppress(FileExistsError):
            (made := next_free(folder)).mkdir()
            return made


@contextmanager
def naming_full_disk(folder: Path, remedy: str) -> Iterator[None]:
    """Each library has its own error for a full disk. torch's does not even say so."""
    try:
        yield
    except NumValueError:
        raise
    except Exception as error:
        if not any(sign in str(error) for sign in _FULL_DISK):
            raise
        place = getattr(error, "filename", None) or folder
        raise NumValueError(
            f"The disk that holds {place} is full, or past its quota. Free some space. {remedy}"
        ) from error


def partial_path(path: Path) -> Path:
    return path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")


@contextmanager
def drafted(path: Path, *, new: bool = False) -> Iterator[Path]:
    """A file's draft, which takes the place of `path` once it is whole. A `new` one replaces no other writer's."""
    draft = partial_path(path)
    try:
        yield draft
        if new and path.exists():
            raise NumValueError(f"{path} was written by another process meanwhile, and is kept. Choose another name.")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def filling(folder: Path, marks: Collection[str]) -> Iterator[Path]:
    """A draft folder, whose files move into `folder` once all are written. The `marks` of a whole folder move last."""
    (draft := partial_path(folder / "files")).mkdir(parents=True, exist_ok=True)
    try:
        yield draft
        for path in sorted(draft.iterdir(), key=lambda path: path.name in marks):
            if (folder / path.name).is_dir():  # a tokenizer's further chat templates
                shutil.rmtree(folder / path.name)
            path.replace(folder / path.name)
    finally:
        shutil.rmtree(draft)


@contextmanager
def writing(path: Path, *, new: bool = False) -> Iterator[TextIO]:
    with drafted(path, new=new) as draft, draft.open("w", encoding="utf-8") as file:
        yield file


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
