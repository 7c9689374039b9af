"""NUPA's four ways to write a number. A number is its canonical text; arithmetic is on exact fractions."""

from fractions import Fraction

INTEGER, FLOAT, FRACTION, SCIENTIFIC = "Integer", "Float", "Fraction", "ScientificNotation"
INDEX, NONE = "int", "none"  # a position, digit or count; no second operand


def value_of(text: str) -> Fraction:
    """The value of a canonical text. Faster than `Fraction(text)`, which must expect any spelling."""
    if "/" in text:
        numerator, _, denominator = text.partition("/")
        return Fraction(int(numerator), int(denominator))
    mantissa, _, exponent = text.partition("e")
    whole, _, decimals = mantissa.partition(".")
    digits, shift = int(whole + decimals), int(exponent or 0) - len(decimals)
    return Fraction(digits * 10**shift) if shift >= 0 else Fraction(digits, 10**-shift)


def write(kind: str, value: Fraction) -> str:
    """The canonical text of a value that is not negative and, unless `kind` is Fraction, has a finite decimal."""
    if kind == FRACTION:
        return f"{value.numerator}/{value.denominator}"
    if kind in (INTEGER, INDEX):
        return str(value.numerator)
    places = value.denominator.bit_length()  # at least its count of twos and of fives
    digits = str(value.numerator * 10**places // value.denominator)
    if kind == FLOAT:
        digits = digits.zfill(places + 1)
        return decimal(digits[:-places], digits[-places:])
    return f"{decimal(digits[0], digits[1:])}e{len(digits) - 1 - places}" if value else "0.0e0"


def decimal(whole: str, decimals: str) -> str:
    """The canonical Float with these digits."""
    return f"{whole.lstrip('0') or '0'}.{decimals.rstrip('0') or '0'}"


def parts(text: str) -> list[str]:
    """The digit strings of a canonical text: `1.25e3` gives `1`, `25` and `3`."""
    return text.replace("/", ".").replace("e", ".").split(".")


def length(kind: str, text: str) -> int:
    """A number's length as NUPA counts it: for Float and ScientificNotation, the decimals alone."""
    if kind == INTEGER:
        return len(text)
    return len(parts(text)[1]) if kind in (FLOAT, SCIENTIFIC) else max(map(len, parts(text)))
