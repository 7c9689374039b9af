"""The error that a user's mistake raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class NumValueError(ValueError):
    """Input that numvalue refuses. The message names the cause and the way out."""


@contextmanager
def explaining(before: str, after: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn an error of one of these `kinds` into ours, with its message on one line between `before` and `after`."""
    try:
        yield
    except kinds as error:
        raise NumValueError(f"{before} {' '.join(str(error).split())[:1000].rstrip('.')}. {after}".strip()) from error


class MissingExtra(NumValueError, ModuleNotFoundError):
    """A library is not installed."""


@contextmanager
def needs_extra(what: str, extra: str) -> Iterator[None]:
    """Around the import of a library that only an extra installs, or installs in a version that is new enough."""
    try:
        yield
    except ImportError as error:
        raise MissingExtra(
            f"{what} needs {error.name}, from the {extra} extra. numvalue is not on PyPI, so run "
            f"pip install 'PATH_TO_CLONE[{extra}]' or pip install 'numvalue[{extra}] @ git+REPOSITORY_URL'."
        ) from error


def suggest(name: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest valid name, and lists them all where they are few."""
    valid = sorted(choices)
    near = get_close_matches(name, valid, n=1)
    guess = f"Did you mean {near[0]!r}?" if near else ""
    listing = f"Choose from: {', '.join(valid)}." if 0 < len(valid) <= 25 else ""
    return f"{guess} {listing}".strip()


def shorten(text: str, limit: int = 48) -> str:
    """Quote `text` for a message, without its middle if it is long."""
    return repr(text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}")


def check_version(what: str, found: object, known: int) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise NumValueError(f"{what} is {found!r}. Give a whole number without quotes, such as {known}.")
    if found > known:
        raise NumValueError(
            f"{what} is {found!r}, but this numvalue reads versions up to {known}. "
            "Install a newer numvalue from its repository."
        )
