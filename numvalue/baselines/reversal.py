"""Reversed digits (Lee et al., arXiv:2307.03381), with NUPA's modes for decimals and fractions (arXiv:2411.03766)."""

import re
from typing import Literal

from numvalue.baselines.base import Rival, replace_in_numbers

Mode = Literal["int", "dec", "each", "total"]

_MANTISSA = re.compile(r"^([-−]?)([0-9,]*)(?:\.([0-9]+))?")
_FRACTION = re.compile(r"(?<![\w.)\]])(?<![0-9][eE][-−+])([0-9]+)/([0-9]+)(?![\w.])")
_COMMA = "\ufdd0"  # a noncharacter


class Reversed(Rival):
    """Answers are written units first: `457 + 283 = 047`. Signs and exponents stay, and commas go."""

    mode: Mode = "int"
    single_digits = True

    def answer(self, text: str) -> str:
        return self._swap(replace_in_numbers(text, _MANTISSA, self._flip))

    def restore(self, text: str, reference: str) -> str:
        """No comma joins digits here: `10,001` stands for the list `01,100`."""
        return self.answer(text.replace(",", _COMMA)).replace(_COMMA, ",")

    def _flip(self, match: re.Match[str]) -> str:
        sign, whole, decimals = match[1], match[2].replace(",", ""), match[3] or ""
        if self.mode != "dec":
            whole = whole[::-1]
        if self.mode != "int":
            decimals = decimals[::-1]
        if self.mode == "total" and whole and decimals:
            whole, decimals = decimals, whole
        return f"{sign}{whole}.{decimals}" if decimals else sign + whole

    def _swap(self, text: str) -> str:
        return _FRACTION.sub(r"\2/\1", text) if self.mode == "total" else text
