"""A user's file as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import charset_normalizer

from numvalue.errors import NumValueError

_ENCODINGS, _SAMPLE = ["utf_8", "utf_16", "cp1252"], 1 << 22


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            sample = raw.read(_SAMPLE) + raw.readline(_SAMPLE)
        sample = sample if len(sample) <= _SAMPLE else sample[: sample.rfind(b"\n") // 2 * 2]  # whole characters
        found = charset_normalizer.from_bytes(sample, cp_isolation=_ENCODINGS, threshold=10).best()
        file = path.open(encoding=(found.encoding if found else "utf_8").replace("utf_8", "utf_8_sig"))
    except OSError as error:
        raise NumValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    with file:
        try:
            yield file
        except UnicodeDecodeError:
            raise NumValueError(f"{path} is not text in one encoding. Save it as text in UTF-8.") from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
