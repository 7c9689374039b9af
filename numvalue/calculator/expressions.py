"""The value of a written expression, such as the one that ends `So she pays 3 hours * ($4 + $5)`."""

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from numvalue.calculator.programs import EXPRESSION
from numvalue.calculator.values import Operand, Result, is_within
from numvalue.numerals import CURRENCY, find_numbers

_MOST_SYMBOLS = 128  # numbers, operators and brackets
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
_X = r"(?<=[0-9)%])[xX](?= ?[-$(.0-9])|(?<= )[xX](?= ?[-$(.]*[0-9])"  # between numbers
_NOTATION = [
    (re.compile(rf"\\times|\\cdot|[×·]|{_X}|(?<=% )of\b"), " * "),
    (re.compile(r"\\div|÷"), "/"),
    (re.compile("[−–]"), "-"),
    (re.compile(r"\\(?=[$%])|\\left|\\right|\([A-Za-z' /]{2,40}\)"), ""),
]
_BRACKETS = str.maketrans("[]", "()")
# What may follow a number: `%`, or a unit of a few words. A letter at its digits, as in `2x`, is a variable.
_AFTER = r"(?P<percent> ?%)?(?:[A-Za-z]{2,}+|[mg]\b)?(?:(?: ?/ ?| |-)[A-Za-z][A-Za-z']*+){0,5}(?P<closing>[ )]*+)"
_OPENING = rf"(?P<opening>(?:[ (]|-(?=\())*+)(?:{CURRENCY} ?)?"
_BETWEEN, _LAST = re.compile(f"{_AFTER}(?P<operator>[-+*/]?){_OPENING}"), re.compile(_AFTER)
_FIRST = re.compile(rf"{_OPENING}\Z")
# What makes an expression part of a larger one, which we cannot read.
_BOUND = re.compile(r"[-+*/^√!{_]\s*\Z|\\(?!\()[A-Za-z]*\s*\Z|\b(?:mod|modulo|plus|minus|times|by|root of|sqrt)\s*\Z")
# A bullet, bold type, and the start of LaTeX.
_LAYOUT = re.compile(r"\A\s*[-*] |\A\s*\*\*|(?<=[A-Za-z:] )\*\*|(?<=[A-Za-z:])\*\*(?= )|\\(?=[(\[])")


class Unreadable(Exception):
    """An expression that has no value, is past a limit, or is part of one with powers, functions or variables."""


def last_expression(line: str, max_digits: int) -> Result | None:
    """The longest expression at the end of `line`. None if that has fewer than two numbers."""
    line = _LAYOUT.sub("", line).translate(_BRACKETS)
    for pattern, plain in _NOTATION:
        line = pattern.sub(plain, line)
    numbers = find_numbers(line)
    if not numbers or not (after := _LAST.fullmatch(line, numbers[-1].end)):
        if numbers and re.search(r"[-+*/^]", line):
            raise Unreadable
        return None

    symbols: list[str | Operand] = []  # from right to left
    for at in reversed(range(len(numbers))):
        number, start = numbers[at], numbers[at - 1].end if at else 0
        money = bool(re.search(rf"{CURRENCY} ?\Z", line[start : number.start][-2:]))
        symbols += [*_marks(after["closing"]), *"%" * bool(after["percent"])]
        symbols.append(Operand.of(number.text, max_digits, money=money))
        if len(symbols) > _MOST_SYMBOLS:
            raise Unreadable
        after = _BETWEEN.fullmatch(line, start, number.start) if at else None
        if after is None or not (sign := after["operator"] or _implied(after, number.text)):
            break
        symbols += [*_marks(after["opening"]), sign]

    before = line[start : number.start][-2 * _MOST_SYMBOLS :]
    if at and len(before) == 1:  # it begins inside `2 3/4`, `1 000`, `1,5` or `10:30`
        raise Unreadable
    first = _FIRST.search(before)
    assert first is not None  # it also matches nothing
    opening, before = _marks(first["opening"]), before[: first.start()]
    if _BOUND.search(before) or (first[0].startswith("(") and before[-1:].isalpha()):
        raise Unreadable
    unopened = symbols.count(")") - symbols.count("(") + opening.count("-")
    return _evaluated([*symbols, *opening[:unopened]][::-1], max_digits)


def _marks(text: str) -> list[str]:
    return list(text.replace(" ", "")[::-1])


def _implied(between: re.Match[str], following: str) -> str:
    """The operator that `2(3 + 4)` leaves out, or that the sign stands for in `5 -3`."""
    if between[0].lstrip(")").startswith("("):
        return "*"
    return "+" if following.startswith("-") and not between[0].strip(" )") else ""


def _evaluated(symbols: list[str | Operand], max_digits: int) -> Result | None:
    """Python's parser knows the precedence. It sees only names, operators and brackets, and nothing is run."""
    operands = [each for each in symbols if isinstance(each, Operand)]
    if len(operands) < 2:
        return None
    if len(symbols) > _MOST_SYMBOLS:
        raise Unreadable
    scaled = "*" in symbols or "/" in symbols  # else `20% + 5%` is 25, and `20 + 5%` is in doubt
    if not scaled and 0 < symbols.count("%") < len(operands):
        raise Unreadable
    values, source, formula = dict[str, Fraction | None](), "", ""
    for symbol, following in zip(symbols, [*symbols[1:], ""], strict=True):
        if isinstance(symbol, str):
            binary = symbol in "+-*/" and bool(source) and (source[-1] == ")" or source[-1].isdigit())
            source += symbol.strip("%")
            formula += f" {symbol} ".translate(str.maketrans("*/", "×÷")) if binary else symbol
        else:
            share = Fraction(1, 100) if following == "%" and scaled else 1
            values[name := f"n{len(values)}"] = None if symbol.value is None else symbol.value * share
            source, formula = source + name, formula + symbol.text

    def value_of(node: ast.expr) -> Fraction:
        found: Fraction | None = None
        if isinstance(node, ast.Name):
            found = values.get(node.id)
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            found = -value_of(node.operand)
        elif isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
            found = _OPERATORS[type(node.op)](value_of(node.left), value_of(node.right))
        if found is None or not is_within(found, max_digits):
            raise Unreadable
        return found

    try:
        return Result(value_of(ast.parse(source, mode="eval").body), EXPRESSION, operands, formula)
    except (SyntaxError, ZeroDivisionError):
        raise Unreadable from None
