"""A user's file as text."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

import ftfy

from numvalue.errors import NumValueError

_SAMPLE = 1 << 22  # bytes, which decide the encoding
_NOT_TEXT = "{} is not text in one encoding. Save it as text in UTF-8."


def encoding_of(path: Path) -> str:
    """UTF-8 or UTF-16, or else a code page of one byte a character, under which no byte is lost."""
    try:
        with path.open("rb") as raw:
            sample = raw.read(_SAMPLE + 2)
        end = next((at for at in range(_SAMPLE, 0, -2) if sample[at : at + 2].isascii()), 0)  # between two characters
        text, encoding = ftfy.guess_bytes(sample[:end])
    except OSError as error:
        raise NumValueError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except UnicodeDecodeError:
        raise NumValueError(_NOT_TEXT.format(path)) from None
    if sample.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
        raise NumValueError(f"{path} is an Excel workbook or an archive, and not text. Save it as CSV or as text.")
    if "\0" in text[:1000]:
        raise NumValueError(_NOT_TEXT.format(path))
    return encoding.removesuffix("-variants")


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    with path.open(encoding=encoding_of(path).replace("utf-8", "utf-8-sig")) as file:
        try:
            yield file
        except UnicodeDecodeError:
            raise NumValueError(_NOT_TEXT.format(path)) from None


def read_text(path: Path) -> str:
    with open_text(path) as file:
        return file.read()
