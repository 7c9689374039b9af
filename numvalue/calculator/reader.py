"""Follows a text token by token, so that nothing that it finds can depend on a later token."""

import copy
import re
from typing import NamedTuple

from numvalue.calculator.expressions import Unreadable, last_expression
from numvalue.calculator.programs import WINDOW
from numvalue.calculator.tokens import SPECIAL, space_of
from numvalue.calculator.values import Operand, Result
from numvalue.numerals import CURRENCY, ITEMS, JOINER

_ITEM = re.compile(ITEMS[2].pattern.encode())
_BEFORE_DIGITS = 8  # the most bytes of a number before its first digit, as in `−€.`
_IN_NUMBER = re.compile(rb"[0-9](?:[.,]|[eE][-+]?)?\Z")
_NEEDS_SPACE = re.compile(rf"(?:[{JOINER}.]|(?<![{JOINER}0-9%])(?:-|−){CURRENCY}?)\Z".encode())
_MONEY = re.compile(rf"{CURRENCY} ?\Z".encode())
_EQUALS = re.compile(rf"(?:=|≈)(?:[ *\\]|{CURRENCY})*\Z".encode())
_TIMES = re.compile(rb"(?<=[0-9])[xX](?=[0-9])")  # to the grammar, the 456 of `123x456` is part of a name
_LINE_START = re.compile("\n|=|≈".encode())


class Mention(NamedTuple):
    """A number of the text."""

    operand: Operand
    first: int  #: the column of its first token
    after: int  #: that of the token after it, which is often its unit
    turn: int  #: the special tokens before it


class Start(NamedTuple):
    """A place after which the head may write a number."""

    numbers: tuple[Mention, ...]  #: the latest first
    spaces: tuple[bytes, ...]  #: what may stand before the number: a space, nothing, or either
    expression: Result | None  #: the one that an `=` has just followed
    turn: int

    @property
    def operands(self) -> list[Operand]:
        return [each.operand for each in self.numbers]


class Reader:
    """For one row. It keeps only the text's tail, so a token costs the same at any length."""

    def __init__(self, max_digits: int) -> None:
        self.max_digits, self._tail = max_digits, 4 * max_digits + 1024
        self._text, self._columns = b"", list[int]()  # the column of each byte's token
        self._scanned = self._turn = 0
        self._numbers: tuple[Mention, ...] = ()
        self._spaces: tuple[bytes, ...] = ()
        self.in_number = False  #: whether the latest token may be part of a number that goes on

    def copy(self) -> "Reader":
        twin = copy.copy(self)
        twin._columns = list(self._columns)
        return twin

    def read(self, token: bytes, column: int) -> Start | None:
        opens = token in (b" ", b"-", b" -") and space_of(token) in self._spaces
        opens |= token == b"-" and self.in_number and self._text.endswith(b" ")  # ` -` may come as two tokens
        self._text = self._text[:-2] + _TIMES.sub(b"*", self._text[-2:] + token)
        self._columns += [column] * len(token)
        if (cut := len(self._text) - self._tail) > self._tail:
            self._text, self._columns, self._scanned = (
                self._text[cut:],
                self._columns[cut:],
                max(self._scanned - cut, 0),
            )
        end = self._text[-16:]
        self.in_number, self._spaces = opens or bool(_IN_NUMBER.search(end)), ()
        if self.in_number:
            return None
        self._take_numbers()
        self._turn += token == SPECIAL
        self._spaces = (b"",) * (not _NEEDS_SPACE.search(end)) + (b" ",) * (not end.endswith(b" "))
        try:
            expression = self._expression(len(equals[0])) if (equals := _EQUALS.search(end)) else None
        except Unreadable:  # any program would then give a wrong result
            return None
        return Start(self._numbers, self._spaces, expression, self._turn) if self._numbers else None

    def _take_numbers(self) -> None:
        for match in _ITEM.finditer(self._text, self._scanned):
            start, self._scanned = match.span()
            if match["number"]:
                money = bool(_MONEY.search(self._text[max(start - 5, 0) : start]))
                operand = Operand.of(match[0].decode(), self.max_digits, money=money)
                mention = Mention(operand, self._columns[start], self._columns[match.end()], self._turn)
                self._numbers = (mention, *self._numbers[: WINDOW - 1])
        self._scanned = max(self._scanned, len(self._text) - _BEFORE_DIGITS)

    def _expression(self, past_equals: int) -> Result | None:
        *earlier, line = _LINE_START.split(self._text[-self._tail : -past_equals])
        cut = not earlier and len(self._text) >= self._tail  # a `^` makes one that reaches the cut unreadable
        return last_expression("^" * cut + line.decode(errors="replace"), self.max_digits)


def written_number(text: bytes, max_digits: int) -> tuple[Operand, int] | None:
    """The number with which `text` begins after any space, and where it ends."""
    match = _ITEM.match(text, len(space_of(text)))
    return (Operand.of(match[0].decode(), max_digits), match.end()) if match and match["number"] else None
