"""NumeroLogic (Schwartz et al., arXiv:2404.00459): each number is preceded by its count of digits."""

import re

from numvalue.baselines.base import Rival, replace_in_numbers

_UNSIGNED = re.compile("[0-9.,]+")
_ADDED = re.compile("<sn>[0-9.]*|<mn>|<en>")


class NumeroLogic(Rival):
    """`-12.625` becomes `-<sn>2.3<mn>12.625<en>`. An exponent is a number of its own."""

    markers = ("<sn>", "<mn>", "<en>")

    def prompt(self, text: str) -> str:
        return replace_in_numbers(text, _UNSIGNED, _wrap)

    def restore(self, text: str, reference: str) -> str:
        """A length that the digits after it do not have is passed over."""
        return _ADDED.sub("", text)


def _wrap(match: re.Match[str]) -> str:
    lengths = ".".join(str(len(part)) for part in match[0].replace(",", "").split("."))
    return f"<sn>{lengths}<mn>{match[0]}<en>"
