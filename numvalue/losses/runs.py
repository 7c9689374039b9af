"""Runs: the stretches of adjacent labels that make up one number."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.devices import refuse_mps
from numvalue.losses.batch import Batch, Digits


class Runs:
    """Splits a batch's M positions into runs of `members` (M,) bool. Any other position is a run of its own.

    A run ends with its row, at an ignored label, and before a token that begins with a space.
    """

    def __init__(self, batch: Batch, members: Tensor) -> None:
        starts = ~(members & before(members) & follows(batch))
        self.first = (torch.arange(len(starts), device=starts.device) * starts).cummax(0).values

    def so_far(self, flags: Tensor) -> Tensor:
        """(M,) how many `flags` (M,) are set in each position's run, up to and with that position."""
        counts = flags.cumsum(0)
        return counts - (counts - flags.long())[self.first]

    def total(self, values: Tensor) -> Tensor:
        """(M,) the sum of `values` (M,) over each position's run."""
        return torch.zeros_like(values).index_add(0, self.first, values)[self.first]


class Places(NamedTuple):
    """Where each of N digits stands in its number. `123` has `right` 2, 1, 0 and `left` 0, 1, 2."""

    left: Tensor
    right: Tensor

    def total(self, values: Tensor) -> Tensor:
        """(N,) the sum of `values` (N,) over each digit's number."""
        first = torch.arange(len(values), device=values.device) - self.left
        return torch.zeros_like(values).index_add(0, first, values)[first]

    def scales(self) -> tuple[Tensor, Tensor]:
        """(N,) float64 each: 10^right, and 1, both scaled down as far as a long number needs."""
        refuse_mps(self.left.device, "This digit loss")
        excess = (self.left + self.right - 100).clamp(min=0).double()
        return 10 ** (self.right - excess), (10**-excess).clamp(min=1e-100)


def before(flags: Tensor) -> Tensor:
    return F.pad(flags, (1, 0))[:-1]


def follows(batch: Batch) -> Tensor:
    """(M,) whether a label stands right after the one before, with no space between them."""
    adjacent = (batch.rows == before(batch.rows)) & (batch.columns == before(batch.columns) + 1)
    return adjacent & ~batch.vocabulary.marks(batch.device).spaced[batch.known_labels]


def flags_of(batch: Batch, digits: Digits, kept: Tensor | None) -> tuple[Tensor, Tensor]:
    """(M,) whether a label is one of the `kept` digits (N,), or of all, and (M,) whether it is a dot."""
    is_digit = torch.zeros_like(batch.labels, dtype=torch.bool)
    is_digit[digits.positions] = True if kept is None else kept
    return is_digit, batch.vocabulary.marks(batch.device).is_dot[batch.known_labels]


def places_of(batch: Batch, digits: Digits, *, kept: Tensor | None = None, across_dots: bool = False) -> Places:
    """A digit that is not `kept` is text to its neighbours. With `across_dots`, `12.34` is read as 1234."""
    is_digit, is_dot = flags_of(batch, digits, kept)
    runs = Runs(batch, is_digit | (is_dot & before(is_digit)) if across_dots else is_digit)
    so_far = runs.so_far(is_digit)
    left, right = so_far - is_digit.long(), runs.total(is_digit.long()) - so_far
    return Places(left[digits.positions], right[digits.positions])
