"""The number grammar. The finder, the tokenizer's rule and the reader of ids are all built from it.

The patterns keep to the syntax that Python's `re` and Oniguruma (in `tokenizers`) share, and their
repeats are possessive, so that a scan is linear in the text.
"""

import re
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

from numvalue.errors import NumValueError, check_version, shorten

#: Version 1 ends a sign at a currency sign, and so reads `-$5` as 5. A checkpoint keeps the one it was trained with.
GRAMMAR_VERSION = 2
NUM_TOKEN = "<num>"
NO_NUM = "<nonum>"  #: in a text, says that the number after it is a label, as in `Option <nonum>3`. It is no token

DIGITS = "0123456789"
MINUS_SIGNS = "-−"
#: Unicode 14's category Sc, written out so that no upgrade of Python changes the grammar.
CURRENCY_SIGNS = (
    "$¢£¤¥\u058f\u060b\u07fe\u07ff\u09f2\u09f3\u09fb\u0af1\u0bf9\u0e3f\u17db\ua838\ufdfc\ufe69\uff04\uffe0\uffe1"
    "\uffe5\uffe6\U00011fdd\U00011fde\U00011fdf\U00011fe0\U0001e2ff\U0001ecb0"
) + "".join(map(chr, range(0x20A0, 0x20C1)))
OPENING_MARKS = f" {MINUS_SIGNS}{CURRENCY_SIGNS}"  #: what may stand between `<num>` and the first digit or point

JOINER = r"A-Za-z_)\]"
_RUN = "[0-9]++"
# These two are no classes: the pattern is also compiled over UTF-8 bytes.
_MINUS = f"(?:{'|'.join(MINUS_SIGNS)})"
CURRENCY = f"(?:{'|'.join(map(re.escape, CURRENCY_SIGNS))})"
_SIGN = rf"((?<![{JOINER}0-9%}}]){_MINUS})"
_WHOLE = f"(?:[1-9][0-9]{{0,2}}(?:,[0-9]{{3}}(?![0-9]))++|{_RUN})"
_UNSIGNED = (
    rf"(?!\.?{_RUN}\.{_RUN}\.[0-9])"
    rf"(?:({_WHOLE})|(?<![{JOINER}0-9.])(?=\.[0-9]))"
    rf"(?:\.({_RUN}))?"
    rf"(?:[eE](?:\+|({_MINUS}))?({_RUN}))?"
)

#: One number. Its groups are the sign, the whole part, the fraction, the exponent's sign and its digits.
NUMBER = f"(?:{_SIGN}{CURRENCY}?)?{_UNSIGNED}"
WHOLE_GROUP, FRACTION_GROUP, EXPONENT_GROUP = 2, 3, 5
#: Digits that are no number: the tail of a name (`mp3`, `v1.2`) or a run with several dots (`10.0.0.1`).
SKIPPED = rf"(?:(?<=[{JOINER}]){_RUN}(?:\.{_RUN})*+|{_RUN}\.{_RUN}(?:\.{_RUN})++)"

#: By grammar version: digits that are skipped, or a number in the group of that name.
ITEMS = {1: re.compile(f"{SKIPPED}|(?P<number>{_SIGN}?{_UNSIGNED})"), 2: re.compile(f"{SKIPPED}|(?P<number>{NUMBER})")}
_PLAINLY = str.maketrans("−", "-", f",{CURRENCY_SIGNS}")

#: The reader of ids spells tokens as bytes, with these two for `<num>` and for what ends any number.
MARKER, STOP = b"#", b"|"
#: A `<num>` in that spelling, with the number that follows it, if one does.
MARKED_NUMBER = re.compile(MARKER + f"(?: ?{NUMBER})?".encode())
#: A number in that spelling, for a model without `<num>`. It also finds the digits of a name, as in `mp3`.
BARE_NUMBER = re.compile(NUMBER.encode())
# By grammar version: a token's start that could be part of a number. At most 5 or 9 bytes in a row are no digits, as in
# " −." and " −€.". Under version 1 a currency sign is spelled as `STOP`, so the two patterns above serve both versions.
_READABLE = {
    version: re.compile(b"(?:%b[0-9])*%b" % ((b"[%b]{0,%d}" % (re.escape(f".,eE+{marks}".encode()), most),) * 2))
    for version, marks, most in ((1, f" {MINUS_SIGNS}", 5), (2, OPENING_MARKS, 9))
}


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
            return Decimal(plainly(self.text))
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


def find_numbers(text: str, *, grammar_version: int = GRAMMAR_VERSION) -> list[Number]:
    """The numbers of `text`, from left to right. `"3-4 is -$1"` holds 3, 4 and -1. One after `<nonum>` is none."""
    check_version("grammar_version", grammar_version, GRAMMAR_VERSION)
    found = (Number(match[0], *match.span()) for match in ITEMS[grammar_version].finditer(text) if match["number"])
    return [number for number in found if not text.endswith((NO_NUM, f"{NO_NUM} "), 0, number.start)]


def plainly(number: str) -> str:
    """A number's text as `float` and `Decimal` read it: `−$1,250` gives `-1250`."""
    return number.translate(_PLAINLY)


def grammar_of(config: object) -> int:
    """The version by which any model's numbers are found."""
    return getattr(config, "grammar_version", GRAMMAR_VERSION)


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


def reader_spelling(token: bytes, grammar_version: int) -> bytes:
    """As much of a token as could be part of a number, then `STOP` if there is more. `b"5km"` gives `b"5|"`."""
    match = _READABLE[grammar_version].match(token)
    assert match is not None  # the pattern also matches nothing
    return token if match.end() == len(token) else match[0] + STOP
