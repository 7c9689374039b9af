"""Each token's role: the part of a number that it is, and its place in that number.

A number's *length* is its count of whole digits plus its exponent: 3 for `305.2` and for `3.052e2`, and 1 for `0.05`.
That is the place of its `<num>`, one above its first digit. A point or a comma has the place of the digit before it.

The lengths are passed in. All else is read from the tokens so far, by a small automaton, so no role depends on a later
token: that of `5.` cannot tell whether it goes on as `5.2`.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import to_host, upload
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.numerals import DIGITS, MARKER, MINUS_SIGNS, OPENING_MARKS

#: The parts. A sign or a space after `<num>` is OPENING too. The point is FRACTION, and the `e` is E_MARK.
WORD, OPENING, WHOLE, FRACTION, E_MARK, EXPONENT = range(6)
ROLES = "digit_roles"  #: their name in a `History`
RECENT = 4  # numbers whose lengths are remembered
NO_DIGIT, NUM = 0, 11  #: the symbols beside those of the digits, which are 1 to 10

_GOES_ON = {
    OPENING: {OPENING_MARKS: OPENING, DIGITS: WHOLE, ".": FRACTION},
    WHOLE: {f"{DIGITS},": WHOLE, ".": FRACTION, "eE": E_MARK},
    FRACTION: {DIGITS: FRACTION, "eE": E_MARK},
    E_MARK: {f"+{MINUS_SIGNS}": E_MARK, DIGITS: EXPONENT},
    EXPONENT: {DIGITS: EXPONENT},
}


class DigitRoles(NamedTuple):
    """Each field is (B, T), or with one more dimension."""

    part: Tensor
    rank: Tensor  #: the digits of its number up to and with this token. An exponent counts its own
    merged: Tensor  #: the tokens of the row, up to and with this one, that share an earlier one's position
    symbol: Tensor  #: one more than the token's last digit, or NO_DIGIT or NUM
    recent: Tensor  #: (B, T, RECENT) the lengths of the latest numbers, from this token's own backwards

    @classmethod
    def of(cls, packed: Tensor) -> "DigitRoles":
        """From (..., 4 + RECENT), the form in which roles are kept, cut and reordered. All zero is a first word."""
        part, rank, merged, symbol = packed[..., :4].unbind(-1)
        return cls(part, rank, merged, symbol, packed[..., 4:])

    @property
    def is_digit(self) -> Tensor:
        """A point or a comma counts as a digit."""
        return (self.part == WHOLE) | (self.part == FRACTION)

    @property
    def place(self) -> Tensor:
        """A token of several digits has its last one's. A word such as `=` looks to the operands' first digits."""
        return torch.where(self.part == WORD, self.recent[..., :2].amax(-1), self.recent[..., 0] - self.rank)


class RoleReader:
    """The automaton for one vocabulary. `spellings` (V, W) holds each token's bytes."""

    def __init__(self, spellings: Tensor) -> None:
        after_byte = np.full((EXPONENT + 1, 256), WORD, np.int8)
        for part, moves in _GOES_ON.items():
            for characters, following in moves.items():
                after_byte[part, list(characters.encode())] = following
        after_byte[:, 0], after_byte[:, ord(MARKER)] = range(len(after_byte)), OPENING  # 0 pads the spellings
        spelled = spellings.cpu().numpy()
        self._opens = spelled[:, 0] == ord(MARKER)
        # By the part before a token and by its id: the part after it, and the digits that it adds to `rank`.
        self._after: np.ndarray = np.arange(len(after_byte))[:, None].repeat(len(spelled), 1)
        self._digits = np.zeros_like(self._after)
        self._symbols = np.where(self._opens, NUM, NO_DIGIT)
        for byte in spelled.T:
            self._after, is_digit = after_byte[self._after, byte], np.isin(byte, list(DIGITS.encode()))
            self._digits += is_digit
            self._symbols[is_digit] = byte[is_digit] - ord("0") + 1
        parts = np.arange(len(after_byte))[:, None]
        self._inside = (self._after != WORD) & ~self._opens  # whether the token goes on with a number
        self._counts_on = self._inside & ((self._after >= E_MARK) == (parts >= E_MARK))
        self._digits *= self._inside

    def read(self, inputs: BackboneInputs, lengths: Tensor | None, before: Tensor | None) -> Tensor:
        """The packed roles of the tokens `before`, and then of the `inputs`. `lengths` (B, T) is read at each `<num>`.

        A token that starts a document is read as if it began its row.
        """
        ids, mask = inputs.ids, inputs.mask
        other = len(self._opens) - 1  # the row of padding, and of tokens that were added later
        real = ids if mask is None else ids.masked_fill(mask == 0, other)
        latest = None if before is None else before[:, -1]
        tokens, given, earlier, anew = to_host([real.clamp(max=other), lengths, latest, inputs.document_starts])
        opens, given = self._opens[tokens], np.zeros_like(tokens) if given is None else given
        roles = np.zeros((len(ids), 1 + ids.shape[1], 4 + RECENT), np.int64)
        roles[:, 1:, 3] = self._symbols[tokens]
        if before is not None:
            roles[:, 0] = earlier
        for column, (token, new) in enumerate(zip(tokens.T, opens.T, strict=True)):
            last, this = roles[:, column], roles[:, column + 1]
            if anew is not None:
                last = last * (1 - anew[:, column, None])
            move = last[:, 0], token
            this[:, 0] = self._after[move]
            this[:, 1] = last[:, 1] * self._counts_on[move] + self._digits[move]
            this[:, 2] = last[:, 2] + self._inside[move]
            this[:, 4:] = last[:, 4:]
            if new.any():
                this[new, 4], this[new, 5:] = given[new, column], last[new, 4:-1]
        read = upload(roles[:, 1:], ids.device)
        return read if before is None else torch.cat([before.to(ids.device), read], 1)
