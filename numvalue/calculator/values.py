"""A number's exact value, and a result's spelling."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from typing import NamedTuple

from numvalue.numerals import CURRENCY_SIGNS, plainly

_BARE = str.maketrans("−", "-", CURRENCY_SIGNS)
_DECIMALS, _SIGNIFICANT = 4, 6  # the least of each in a quotient that does not end


class Operand(NamedTuple):
    text: str  #: as the head would copy it: without a currency sign, and with a digit before any point
    value: Fraction | None  #: None past the limit
    money: bool = False

    @classmethod
    def of(cls, number: str, max_digits: int, *, money: bool = False) -> "Operand":
        """From the text of one number. Its digits count as they would stand without an exponent."""
        text, value = number.translate(_BARE), None
        with suppress(InvalidOperation):  # an exponent that no Decimal holds
            exact = Decimal(plainly(text))
            if max(exact.adjusted() + 1, 1) + max(-int(exact.as_tuple().exponent), 0) <= max_digits:
                value = Fraction(exact)
        text = text.replace(".", "0.") if text.lstrip("-").startswith(".") else text
        return cls(text, value, money or len(number.translate(_BARE)) < len(number))


class Result(NamedTuple):
    """A calculation that has been carried out."""

    value: Fraction
    operation: str
    operands: Sequence[Operand]
    formula: str


def is_within(value: Fraction, max_digits: int) -> bool:
    """A quick bound, which keeps each step of a calculation short. `spelled` has the exact one."""
    return max(value.numerator.bit_length(), value.denominator.bit_length()) <= 8 * max_digits


def spelled(value: Fraction, operands: Sequence[Operand], max_digits: int) -> tuple[str, bool] | None:
    """The text of `value` in its operands' style, and whether it is rounded. None past the limit.

    A third of `1,000,000` is `333,333.3333`, twice `$1.25` is `2.50`, and twice `6e23` is `1.2e24`.
    """
    scientific = bool(value) and any("e" in each.text.lower() for each in operands)
    places, size = _ending_places(value), _power_of_ten(abs(value))
    if rounded := places is None:
        places = _SIGNIFICANT - 1 - size if scientific else max(_DECIMALS, _SIGNIFICANT - 1 - size)
    assert places is not None
    cents = (each.money or each.text.endswith("0") for each in operands if each.text[-3:-2] == ".")
    if not scientific and (any(cents) or (places and any(each.money for each in operands))):
        places = max(places, 2)
    if max(size + 1, 1) + max(places, 0) > max_digits:
        return None
    sign, digits, _ = Decimal(round(value * Fraction(10) ** places)).as_tuple()
    exact = Decimal((sign, digits, -places))
    if not scientific:
        return format(exact, ",f" if any("," in each.text for each in operands) else "f"), rounded
    mantissa, exponent = format(exact, "e").split("e")
    mantissa = mantissa.rstrip("0").rstrip(".") if "." in mantissa and not rounded else mantissa
    return f"{mantissa}e{int(exponent)}", rounded


def is_written_as(value: Fraction, written: Operand) -> bool:
    """Whether a text's number is `value`, exactly or rounded to its two or more decimals and three or more digits."""
    if written.value is None or value == written.value:
        return written.value is not None
    decimals = written.text.partition(".")[2]
    if len(decimals) < 2 or not decimals.isdecimal():
        return False
    scale = 10 ** len(decimals)
    return abs(written.value) * scale >= 100 and 2 * scale * abs(value - written.value) <= 1


def _ending_places(value: Fraction) -> int | None:
    """The decimals that `value` needs, or None if they do not end."""
    rest, places = value.denominator, 0
    while factor := next((each for each in (10, 5, 2) if rest % each == 0), 0):
        rest, places = rest // factor, places + 1
    return places if rest == 1 else None


def _power_of_ten(size: Fraction) -> int:
    """That of the first digit: 2 for 305, and -2 for 0.05."""
    if not size:
        return 0
    guess = Decimal(size.numerator).adjusted() - Decimal(size.denominator).adjusted()
    return guess - (size < Fraction(10) ** guess)
