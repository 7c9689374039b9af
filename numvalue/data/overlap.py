"""How much of a test text also stands in the training text, wherever each was cut into files and passages."""

import re
from collections.abc import Iterable, Sequence

_LONG_LINE = 200  # characters. A longer one may have been cut, so it is compared by its sentences
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=[。\uff01\uff1f])")


def count_seen(test: Sequence[str], training: Iterable[str]) -> int:
    """The passages of `test` of which half, or as much as a long line, is in `training`. A shared heading is less."""
    passages = [pieces for text in test if (pieces := _pieces(text))]
    unseen = {piece for pieces in passages for piece in pieces}
    for text in training if unseen else ():
        unseen.difference_update(_pieces(text))
    return sum(
        sum(len(piece) for piece in pieces if piece not in unseen) >= min(sum(map(len, pieces)) / 2, _LONG_LINE)
        for pieces in passages
    )


def _pieces(text: str) -> list[str]:
    lines = (_SENTENCE_END.split(line) if len(line) > _LONG_LINE else (line,) for line in text.splitlines())
    return [piece for line in lines for piece in map(str.strip, line) if piece]
