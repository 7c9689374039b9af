"""The exact answer to each NUPA question."""

import operator
from collections.abc import Callable
from fractions import Fraction
from typing import Any, Literal

from numvalue.data.nupa import notation
from numvalue.data.nupa.tasks import Task

Sig = Literal["official", "correct"]

_ON_VALUES: dict[str, Callable[[Fraction, Fraction], Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "multiply_hard": operator.mul,
    "truediv": operator.truediv,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "max": max,
    "min": min,
}
_ON_DIGITS: dict[str, Callable[[int, int], int]] = {
    "digit_max": max,
    "digit_min": min,
    "digit_add": lambda a, b: (a + b) % 10,
}


def solve(task: Task, a: str, b: str, sig: Sig = "official") -> str:
    """The answer's canonical text, from the operands as the prompt writes them."""
    if task.base in _ON_VALUES:
        return notation.write(task.answer, _ON_VALUES[task.base](notation.value_of(a), notation.value_of(b)))
    if task.base in _ON_DIGITS:
        return _digit_by_digit(_ON_DIGITS[task.base], a, b)
    digits = a.replace(".", "")
    match task.base:
        case "get_digit":
            return digits[int(b)]
        case "length":
            return str(len(digits))
        case "count":
            return str(digits.count(b))
        case "sig":
            return _official_sig(a, int(b)) if sig == "official" else _correct_sig(a, int(b))
        case _:  # to_float and to_scient
            return notation.write(task.answer, notation.value_of(a))


def _digit_by_digit(combine: Callable[[int, int], int], a: str, b: str) -> str:
    def combined(x: str, y: str, pad: Callable[[str, int, str], str]) -> str:
        width = max(len(x), len(y))
        pairs = zip(pad(x, width, "0"), pad(y, width, "0"), strict=True)
        return "".join(str(combine(int(p), int(q))) for p, q in pairs)

    (a_whole, point, a_decimals), (b_whole, _, b_decimals) = a.partition("."), b.partition(".")
    whole = combined(a_whole, b_whole, str.rjust)
    return notation.decimal(whole, combined(a_decimals, b_decimals, str.ljust)) if point else str(int(whole))


def _official_sig(a: str, figures: int) -> str:
    """With the benchmark's faults: 5 rounds down, a carry leaves the exponent, and zeros get one more."""
    if not notation.value_of(a):
        return "0.0e0"
    digits = a.replace(".", "").ljust(figures + 1, "0")
    kept = str(int(digits[:figures]) + (digits[figures] >= "6"))
    extra = "" if kept[1:].strip("0") else "0"
    return f"{kept[0]}.{kept[1:]}{extra}e{len(a.partition('.')[0]) - 1}"


def _correct_sig(a: str, figures: int) -> str:
    """Rounded half up, and written with exactly `figures` digits."""
    if not notation.value_of(a):
        return "0.0e0"
    first, rest, exponent = notation.parts(notation.write(notation.SCIENTIFIC, notation.value_of(a)))
    digits = (first + rest).ljust(figures + 1, "0")
    kept = str(int(digits[:figures]) + (digits[figures] >= "5"))
    return f"{kept[0]}.{kept[1:figures]}e{int(exponent) + len(kept) - figures}"
