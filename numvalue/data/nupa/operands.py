"""Operands, drawn as the official benchmark draws them."""

from fractions import Fraction
from functools import lru_cache
from random import Random

from numvalue.data.nupa.notation import FLOAT, FRACTION, INTEGER, SCIENTIFIC, decimal, length, parts, value_of, write
from numvalue.data.nupa.tasks import Task

_LONGER_FIRST = ("multiply_easy", "get_digit", "length", "count", "to_float", "to_scient", "sig")
_LARGER_FIRST = ("sub", "floordiv", "mod", "mod_easy")


def draw_operands(task: Task, size: int, rng: Random, *, training: bool) -> tuple[str, str]:
    """The two operands for nominal length `size`. The second is empty where the task has none."""
    kind = task.a
    other = rng.randint(1 if training else max(1, size // 2), size)
    hard = task.op in ("max_hard", "min_hard")
    if hard and kind == INTEGER:
        other = size
    a, b = _random_number(kind, size, rng), _random_number(kind, other, rng)
    if hard:
        b = _made_alike(kind, a, b, other, rng)
    if other != size and rng.random() < 0.5:
        a, b = b, a
    if (task.op in _LONGER_FIRST and length(kind, b) > length(kind, a)) or (
        task.op in _LARGER_FIRST and value_of(b) > value_of(a)
    ):
        a, b = b, a
    a, b = _changed(task, a, b, size)
    if task.base in ("truediv", "floordiv", "mod") and not value_of(b):
        b = write(kind, Fraction(1))
    return a, b


def _random_number(kind: str, size: int, rng: Random) -> str:
    def digits(count: int) -> int:
        return rng.randrange(10 ** (count - 1), 10**count)

    if kind == INTEGER:
        return str(rng.randrange(10) if size == 1 else digits(size))
    if kind == FRACTION:
        while True:
            value = Fraction(rng.randrange(10**size), digits(size))
            if len(str(value.denominator)) == size:
                return write(FRACTION, value)
    decimals = str(rng.randrange(10 ** (size - 1)) * 10 + rng.randint(1, 9)).zfill(size)
    if kind == FLOAT:
        return f"{digits(rng.randint(1, size))}.{decimals}"
    return f"{digits(1)}.{decimals}e{rng.randint(0, 99)}"


def _made_alike(kind: str, a: str, b: str, size: int, rng: Random) -> str:
    """`b`, of length `size`, with some of the leading digits of `a`."""
    x, y = parts(a), parts(b)
    if kind == INTEGER:
        shared = rng.randrange(size)
        return a[:shared] + b[shared:]
    if kind == FLOAT:
        shared = rng.randrange(size)
        return f"{x[0]}.{x[1][:shared]}{y[1][shared:]}" if rng.random() < 0.7 else b
    exponent = x[2] if rng.random() < 0.8 else y[2]
    shared = rng.randint(-1, size - 1)
    mantissa = f"{x[0]}.{x[1][:shared]}{y[1][shared:]}" if shared >= 0 else f"{y[0]}.{y[1]}"
    return f"{mantissa}e{exponent}"


@lru_cache(maxsize=4096)
def _seeded(seed: str, low: int, high: int) -> int:
    """The official side draws: a new generator seeded with a part of b. They are far from uniform."""
    return Random(int(seed)).randint(low, high)


def _cut(kind: str, text: str) -> str:
    """A number shortened to length 3 at most."""
    if length(kind, text) <= 3:
        return text
    x = parts(text)
    if kind == INTEGER:
        return str(int(text[-3:]))
    if kind == FRACTION:
        return write(FRACTION, Fraction(int(x[0][-3:]), int(x[1][-3:]) or 1))
    return decimal(x[0][-3:], x[1][:3]) + (f"e{x[2]}" if kind == SCIENTIFIC else "")


def _with_exponent(text: str, exponent: int) -> str:
    return f"{text.partition('e')[0]}e{exponent}"


def _changed(task: Task, a: str, b: str, size: int) -> tuple[str, str]:
    """The pair after the task's own change."""
    kind, x, y = task.a, parts(a), parts(b)
    digits = len(a.replace(".", ""))
    match task.op:
        case "add" if kind == SCIENTIFIC:
            exponent = min(int(x[2]), 98)
            return _with_exponent(a, exponent), _with_exponent(b, min(max(exponent + _seeded(y[0], -5, 5), 0), 98))
        case "sub" if kind == SCIENTIFIC:
            exponent = max(int(x[2]), 1)
            a, b = _with_exponent(a, exponent), _with_exponent(b, max(exponent + _seeded(y[0], -5, -1), 0))
            return (write(kind, value_of(a) + 1) if value_of(a) - value_of(b) <= 1 else a), b
        case "add_easy":
            return (_cut(kind, a), b) if length(kind, a) <= length(kind, b) else (a, _cut(kind, b))
        case "multiply_easy" | "mod_easy":
            return a, _cut(kind, b)
        case "mod":
            return a, str(int(b) % 10 ** (7 * len(a) // 10 + 1))
        case "max" | "min" if kind == FRACTION:
            a, b = (write(kind, 1 / value if value > 1 else value) for value in (value_of(a), value_of(b)))
            return a, b
        case "get_digit":
            return a, str(_seeded(y[0], 0, digits - 1))
        case "count":
            return a, str(_seeded(y[0], 0, 9))
        case "sig":
            return a, str(_seeded(y[0], 2, max(2, digits)))
        case "to_float" if kind == FRACTION:
            denominator = 2 ** _seeded(y[0], 0, size) * 5 ** _seeded(y[1], 0, size)
            return write(kind, Fraction(max(map(int, x)), denominator)), ""
        case "to_float":
            return _with_exponent(a, _seeded(y[0], 0, min(int(x[2]), size))), ""
        case "to_scient" if kind == INTEGER:
            return a[: len(a) - _seeded(b, 0, size // 2)].ljust(len(a), "0"), ""
        case "to_scient" | "length":
            return a, ""
        case _:
            return a, b
