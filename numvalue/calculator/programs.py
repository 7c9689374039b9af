"""The calculations among which the head chooses. Their order is that of its outputs, so stored heads depend on it."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

from numvalue.calculator.values import Operand, Result, is_within, is_written_as

WINDOW = 16  #: the latest numbers, which a program can take
COPY, EXPRESSION = "copy", "expression"
ARITHMETIC = {"+": operator.add, "-": operator.sub, "×": operator.mul, "÷": operator.truediv}


class Program(NamedTuple):
    operation: str
    ranks: tuple[int, ...]  #: of its operands, where 0 is the latest number


POINTING = [Program(COPY, (rank,)) for rank in range(WINDOW)]
POINTING += [Program(sign, ranks) for sign in ARITHMETIC for ranks in product(range(WINDOW), repeat=2)]
#: These point at nothing: the expression before `=`, and the sum and the product of the last 3 to 6 numbers.
FIXED = [Program(EXPRESSION, ()), *(Program(sign, (*range(count),)[::-1]) for sign in "+×" for count in range(3, 7))]
PROGRAMS = POINTING + FIXED
_WITHIN = [
    [at for at, each in enumerate(PROGRAMS) if max(each.ranks, default=0) < count] for count in range(WINDOW + 1)
]


def run(program: Program, numbers: Sequence[Operand], expression: Result | None, max_digits: int) -> Result | None:
    """None for a division by zero, and past the limit. `numbers` has the latest first."""
    if program.operation == EXPRESSION:
        return expression
    operands = [numbers[rank] for rank in program.ranks]
    values = [each.value for each in operands if each.value is not None]
    if len(values) < len(operands) or (program.operation == "÷" and not values[1]):
        return None
    value = values[0] if program.operation == COPY else reduce(ARITHMETIC[program.operation], values)
    formula = f" {program.operation} ".join(each.text for each in operands)
    return Result(value, program.operation, operands, formula) if is_within(value, max_digits) else None


def giving(written: Operand, numbers: Sequence[Operand], expression: Result | None, max_digits: int) -> list[int]:
    """The indices of the programs whose result is the number that a text has."""
    results = ((at, run(PROGRAMS[at], numbers, expression, max_digits)) for at in _WITHIN[len(numbers)])
    return [at for at, result in results if result and is_written_as(result.value, written)]
