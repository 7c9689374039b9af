"""Output folders. One that is in use is never written to."""

import json
import os
from itertools import count
from pathlib import Path
from typing import Any

from numvalue.errors import NumValueError


def unused(folder: str | os.PathLike[str], remedy: str = "Choose another --out.") -> Path:
    """`folder`, if it is empty or not there yet."""
    folder = Path(folder)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise NumValueError(f"{folder} is in use, and nothing in it was changed. {remedy}")
    return folder


def next_free(folder: Path) -> Path:
    """`folder`, or else the first of `folder-2`, `folder-3`, ... that does not exist."""
    names = (folder.with_name(f"{folder.name}-{number}") if number > 1 else folder for number in count(1))
    return next(name for name in names if not name.exists())


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
