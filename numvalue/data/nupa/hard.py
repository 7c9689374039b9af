"""Hard cases of the aligned tasks: operands that random digits almost never give. They are ours, not NUPA's.

A *chain* is a run of places that pass a carry or a borrow on: in a sum their digits add up to 9, and in a difference
they are equal. The place below the chain decides whether there is one to pass, and does so in half of the cases.
"""

from collections.abc import Callable
from functools import cache, partial
from itertools import product
from random import Random
from typing import NamedTuple

from numvalue.data.nupa import notation
from numvalue.data.nupa.notation import FLOAT, INTEGER, decimal
from numvalue.data.nupa.tasks import ALIGNED, Task

Operands = tuple[int, int]
_SUMS, _CHOICES = ("add", "sub"), ("max", "min", "digit_max", "digit_min")
_COLUMNS = list(product(range(10), range(10)))


def _random(size: int, rng: Random) -> int:
    return rng.randrange(10 ** (size - 1), 10**size)


@cache
def _columns(op: str, *effects: int) -> list[Operands]:
    """The pairs of digits that make a carry or a borrow (1), pass one on (0) or end it (-1)."""
    excess = {(a, b): a + b - 9 if op == "add" else b - a for a, b in _COLUMNS}
    return [pair for pair, each in excess.items() if (each > 0) - (each < 0) in effects]


def _joined(columns: list[Operands]) -> Operands:
    a, b = ("".join(map(str, digits)) for digits in zip(*columns, strict=True))
    return int(a), int(b)


def _chain(lengths: range, op: str, size: int, rng: Random, turn: int) -> Operands | None:
    """A difference needs a place above its chain, to borrow from."""
    if not (fitting := [each for each in lengths if each < size - (op == "sub")]):
        return None
    length = fitting[turn // 2 % len(fitting)]
    above = rng.randint(op == "sub", size - length - 1)
    kinds = [_COLUMNS] * (above - 1) + [_columns(op, -1, 1)] * (above > 0) + [_columns(op, 0)] * length
    kinds += [_columns(op, 1 if turn % 2 else -1)] + [_COLUMNS] * (size - above - length - 1)
    columns = [rng.choice(kind) for kind in kinds]
    if op == "sub" and (top := _joined(columns[:above]))[0] < top[1]:
        columns[:above] = [(b, a) for a, b in columns[:above]]
    return _joined(columns)


def _one_sided(op: str, size: int, rng: Random, turn: int) -> Operands | None:
    """The chain runs against digits that are not there, as in 99999 + 1 and 300002 - 5."""
    if (room := size - (op == "sub")) < 2:
        return None
    short = rng.randint(1, min(room - 1, rng.choice((1, 3))))
    length = rng.choice((room - short, rng.randint(1, room - short)))
    low: list[Operands] = [rng.choice(_columns(op, 1 if turn % 2 else -1)), *rng.choices(_COLUMNS, k=short - 1)]
    top = [(rng.choice((1, rng.randrange(10))), 0) for _ in range(size - length - short)]
    return _joined(top + [(9 if op == "add" else 0, 0)] * length + low)


def _growing(op: str, size: int, rng: Random, turn: int) -> Operands:
    """The sum is just over a power of ten."""
    b = _random(rng.randint(1, size), rng)
    return 10**size - b + rng.randrange(min(b, 10 ** rng.randrange(size))), b


def _cancelling(op: str, size: int, rng: Random, turn: int) -> Operands:
    a, left = _random(size, rng), min(turn % 4, size - 1)
    return a, a - (_random(left, rng) if left else 0)


def _alike(op: str, size: int, rng: Random, turn: int) -> Operands:
    a, unit = _random(size, rng), 10 ** rng.randrange(min(size, 3))
    digit = a // unit % 10
    return a, a + ((digit + rng.randint(1, 9)) % 10 - digit) * unit


def _runs(op: str, size: int, rng: Random, turn: int) -> Operands:
    def number(size: int) -> int:
        text = rng.choice(("1", "9", str(rng.randint(1, 9))))
        while len(text) < size:
            text += rng.choice("09") * rng.randint(1, size) + rng.choice(("", str(rng.randrange(10))))
        return int(text[:size])

    return number(size), number(rng.choice((size, rng.randint(1, size))))


def _unequal(op: str, size: int, rng: Random, turn: int) -> Operands | None:
    return (_random(size, rng), _random(1 + turn % 2, rng)) if size > 3 else None


class Kind(NamedTuple):
    ops: tuple[str, ...]
    #: From the operation, the size and a turn, by which the variants alternate. None where the size is too small.
    draw: Callable[[str, int, Random, int], Operands | None]
    tested_on: tuple[str, ...] = (INTEGER, FLOAT)

    def suits(self, task: Task) -> bool:
        return task.name in ALIGNED and task.op in self.ops

    def operands(self, task: Task, size: int, rng: Random, turn: int, decimals: int = 1) -> tuple[str, str] | None:
        """The longer has `size` digits. Of a Float's, at least `decimals` follow the point, and last zeros are lost."""
        pair = self.draw(task.op, size, rng, turn)
        if pair is None or len(str(max(pair))) != size or (task.a == FLOAT and size <= decimals):
            return None
        a, b = map(str, sorted(pair, reverse=True) if task.op == "sub" else rng.sample(pair, 2))
        if task.a == INTEGER:
            return a, b
        whole = rng.randint(1, size - decimals)
        a, b = (decimal(each.zfill(size)[:whole], each.zfill(size)[whole:]) for each in (a, b))
        return a, b


KINDS = {
    **{
        f"chains of {low} to {high}": Kind(_SUMS, partial(_chain, range(low, high + 1)), (INTEGER,))
        for low, high in ((1, 2), (3, 6), (7, 9), (10, 15))
    },
    "one-sided chains": Kind(_SUMS, _one_sided, (INTEGER,)),
    "sums that grow": Kind(("add",), _growing),
    "differences that cancel": Kind(("sub",), _cancelling),
    "one late digit differs": Kind(_CHOICES, _alike),
    "runs of 0 and 9": Kind((*_SUMS, *_CHOICES, "digit_add"), _runs),
    "unequal lengths": Kind((*_SUMS, *_CHOICES, "digit_add"), _unequal),
}


def training_operands(task: Task, size: int, least: int, rng: Random) -> tuple[str, str]:
    """Of any kind that suits an aligned task, with a NUPA length of at least `least`: for Floats, of decimals."""
    kinds, size = [kind for kind in KINDS.values() if kind.suits(task)], max(size, least + (task.a == FLOAT))
    while True:
        found = rng.choice(kinds).operands(task, size, rng, rng.randrange(120), least)
        if found and max(notation.length(task.a, each) for each in found) >= least:
            return found
