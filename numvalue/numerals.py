"""The number grammar. The finder, the tokenizer's rule and the reader of ids are all built from it.

The patterns keep to the syntax that Python's `re` and Oniguruma (in `tokenizers`) share, and their
repeats are possessive, so that a scan is linear in the text.
"""

import re
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from numvalue.errors import NumValueError, shorten

GRAMMAR_VERSION = 1
NUM_TOKEN = "<num>"
NO_NUM = "<nonum>"  #: in a text, says that the number after it is a label, as in `Option <nonum>3`. It is no token

DIGITS = "0123456789"
MINUS_SIGNS = "-−"

JOINER = r"A-Za-z_)\]"
_RUN = "[0-9]++"
_MINUS = f"(?:{'|'.join(MINUS_SIGNS)})"  # not a class: the pattern is also compiled over UTF-8 bytes
_WHOLE = f"(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{3}}(?![0-9]))++|{_RUN})"

#: One number. Its groups are the sign, the whole part, the fraction, the exponent's sign and its digits.
NUMBER = (
    rf"((?<![{JOINER}0-9%}}]){_MINUS})?"
    rf"(?!\.?{_RUN}\.{_RUN}\.[0-9])"
    rf"(?:({_WHOLE})|(?<![{JOINER}0-9.])(?=\.[0-9]))"
    rf"(?:\.({_RUN}))?"
    rf"(?:[eE](?:\+|({_MINUS}))?({_RUN}))?"
)
WHOLE_GROUP, FRACTION_GROUP, EXPONENT_GROUP = 2, 3, 5
#: Digits that are no number: the tail of a name (`mp3`, `v1.2`) or a run with several dots (`10.0.0.1`).
SKIPPED = rf"(?:(?<=[{JOINER}]){_RUN}(?:\.{_RUN})*+|{_RUN}\.{_RUN}(?:\.{_RUN})++)"

_ITEM = re.compile(f"{SKIPPED}|(?P<number>{NUMBER})")

#: The reader of ids spells tokens as bytes, with these two for `<num>` and for what ends any number.
MARKER, STOP = b"#", b"|"
#: A `<num>` in that spelling, with the number that follows it, if one does.
MARKED_NUMBER = re.compile(MARKER + f"(?: ?{NUMBER})?".encode())
#: A number in that spelling, for a model without `<num>`. It also finds the digits of a name, as in `mp3`.
BARE_NUMBER = re.compile(NUMBER.encode())
# No number holds more than five bytes in a row that are not digits (" −.").
_MARKS = b"[" + re.escape(f" .,eE+{MINUS_SIGNS}".encode()) + b"]{0,5}"
_READABLE = re.compile(b"(?:%b[0-9])*%b" % (_MARKS, _MARKS))


@dataclass(frozen=True)
class Number:
    """A number as it stands in a text: `text == source[start:end]`."""

    text: str
    start: int
    end: int

    @property
    def value(self) -> Decimal:
        """The exact value."""
        try:
            return Decimal(self.text.replace(",", "").replace("−", "-"))
        except InvalidOperation:
            raise NumValueError(
                f"The exponent of {shorten(self.text)} is too large for a Decimal. Use the number's text."
            ) from None


class Numeral(NamedTuple):
    """A value as digit strings. Commas and leading zeros are gone; trailing zeros stay, as in a Decimal."""

    negative: bool
    whole: str
    fraction: str
    negative_exponent: bool
    exponent: str

    def __str__(self) -> str:
        fraction = f".{self.fraction}" if self.fraction else ""
        exponent = f"e{'-' * self.negative_exponent}{self.exponent}" if self.exponent else ""
        return f"{'-' * self.negative}{self.whole}{fraction}{exponent}"


def find_numbers(text: str) -> list[Number]:
    """The numbers of `text`, from left to right. `"3-4 is -1"` holds 3, 4 and -1."""
    return [Number(match[0], *match.span()) for match in _ITEM.finditer(text) if match["number"]]


def marked_numeral(match: re.Match[bytes]) -> Numeral | None:
    """The value in a match of `MARKED_NUMBER` or `BARE_NUMBER`, or None for a `<num>` that no number follows."""
    sign, whole, fraction, exponent_sign, exponent = match.groups(b"")
    if not (whole or fraction):
        return None
    return Numeral(
        bool(sign),
        whole.replace(b",", b"").lstrip(b"0").decode() or "0",
        fraction.decode(),
        bool(exponent_sign),
        (exponent.lstrip(b"0") or exponent[:1]).decode(),
    )


def parse_numeral(text: str) -> Numeral:
    """The value of a text that is one number and nothing else."""
    match = MARKED_NUMBER.fullmatch(MARKER + text.encode())
    numeral = marked_numeral(match) if match else None
    if numeral is None:
        raise NumValueError(f"{shorten(text)} is not one number. Write it like '12', '-0.5' or '1.2e3'.")
    return numeral


def reader_spelling(token: bytes) -> bytes:
    """As much of a token as could be part of a number, then `STOP` if there is more. `b"5km"` gives `b"5|"`."""
    match = _READABLE.match(token)
    assert match is not None  # the pattern also matches nothing
    return token if match.end() == len(token) else match[0] + STOP
