"""What each token does to a number that is being written: it goes on with it, ends it, or spoils it."""

import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

from numvalue.numerals import MARKER, NUMBER, STOP
from numvalue.tokenization.spelling import reader_spellings

_WRITTEN = re.compile(MARKER + f"? ?({NUMBER})".encode())
_MINUS = "−".encode()
_ENDINGS = (b"000", b"00", b"0", b".0", _MINUS[1:] + b"0", _MINUS[2:] + b"0")  # one of them mends any open number
_ALIKE = bytes.maketrans(b"23456789", b"1" * 8)  # the grammar tells only 0 from the other digits


class Continuations(NamedTuple):
    """Tokens that are in neither part leave no number."""

    going_on: np.ndarray  #: ids
    #: Ids, by where the number ends, counted in the text so far and the bytes that these tokens add to the number.
    ending: dict[tuple[int, bytes], np.ndarray]


class NumberWriter:
    """Follows a text that is to begin with one number, after an optional `<num>` and an optional space."""

    def __init__(self, backend: Tokenizer, size: int) -> None:
        """`size` is the width of the logits, which may exceed the vocabulary."""
        spellings = reader_spellings(backend)[:size]
        self.spellings = [each or STOP for each in spellings] + [STOP] * (size - len(spellings))
        self._ids = defaultdict(list)
        for index, spelled in enumerate(self.spellings):
            self._ids[spelled].append(index)
        self._known: dict[tuple[bytes, bool], Continuations] = {}

    def after(self, text: bytes, *, spaced: bool) -> Continuations:
        """With `spaced`, the space before the number is not optional."""
        key = (re.sub(b"(?<=[0-9.])0", b"1", text).translate(_ALIKE), spaced)
        if key not in self._known:
            self._known[key] = self._sort(*key)
        return self._known[key]

    def _sort(self, text: bytes, spaced: bool) -> Continuations:
        going_on = []
        ending: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        for spelled, ids in self._ids.items():
            longer = text + spelled
            if spaced and longer.removeprefix(MARKER)[:1] not in (b"", b" "):
                continue
            if any((match := _WRITTEN.match(longer + more)) and match.end() > len(longer) for more in _ENDINGS):
                going_on += ids
            elif match := _WRITTEN.match(longer):
                ending[match.end(), longer[len(text) : match.end()]] += ids
        ids_of = {key: np.array(ids) for key, ids in ending.items()}
        return Continuations(np.array(sorted(going_on, key=self.spellings.__getitem__), np.int64), ids_of)


def written_number(text: bytes, end: int, added: bytes) -> str:
    """The number that `text` becomes under a key of `Continuations.ending`."""
    return (text + added)[:end].removeprefix(MARKER).strip().decode()
