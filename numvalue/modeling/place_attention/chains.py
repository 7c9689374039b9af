"""A *chain* head looks down the columns of the last two numbers, and stops at the first that matters.

A carry is decided by the nearest lower place that does not just pass one on, however far that is. So this head has a
slope in place of a window, and the slope depends on the digits. The search passes a column with some chance, and a
key's bias is the logarithm of the chance that it stops just there: stick-breaking (Tan et al., arXiv:2410.17980).

A head's *gates* are a learned distribution over the 19 sums and the 19 differences of two digits, and a column is
passed with the share of its sum and of its difference. They start even, and training settles on one, such as the sum 9.
As the shares add up to 1, most columns must stop the search. With a free gate for each pair of digits, heads learned to
pass all columns, and then failed on long numbers.

One key stands for each column: the second number's digit, or the first's above the second's start. A missing digit
counts as 0. The search begins below the place that is to be written next.
"""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from numvalue.modeling.place_attention.digit_roles import NO_DIGIT, NUM, WORD, DigitRoles

GATES = 38  #: the sums from 0 to 18, and then the differences from -9 to 9
_GAIN = 20  # the gates are stored this much smaller, so that they learn this much faster than other weights
_LEAST_STOP = 1e-6
_NEXT = 1 << 40  # from a number's columns to the next one's, in one rising order of all


class Columns(NamedTuple):
    """What each token is in a column. The fields are (B, K)."""

    numbers: Tensor  #: the count of numbers so far, which skips two where a document starts
    places: Tensor  #: of digits, and past any place for other tokens
    pairs: Tensor  #: (B, 2, K): its column's pair as a digit of the second number, and of the first

    @classmethod
    def of(cls, roles: DigitRoles, places: Tensor, documents: Tensor | None) -> Self:
        numbers = (roles.symbol == NUM).cumsum(1) + (0 if documents is None else 2 * documents)
        own = roles.symbol * roles.is_digit
        others = own == NO_DIGIT
        order = (numbers * _NEXT - places).masked_fill_(others, -_NEXT).cummax(1).values
        at = torch.searchsorted(order, wanted := order - _NEXT)
        digits = (own - 1).clamp_(min=0)
        partners = digits.gather(1, at) * (order.gather(1, at) == wanted)
        return cls(numbers, places.masked_fill(others, _NEXT), torch.stack([10 * partners + digits, 10 * digits], 1))

    def searched(self, roles: DigitRoles, places: Tensor, queries: slice) -> "Search":
        written = (roles.part[:, queries] != WORD).long()[..., None]  # a query's own number is no operand
        back = self.numbers[:, queries, None] - written - self.numbers[:, None]
        keys = self.places[:, None]
        below, above_second = (
            keys < places[:, queries, None] - written,
            keys >= roles.recent[:, queries].gather(2, written),
        )
        second, first = ((each & below)[:, None].float() for each in (back == 0, (back == 1) & above_second))
        return Search(self.pairs, second, first, second + first)


class Search(NamedTuple):
    """The masks are (B, 1, Q, K), and floats: a CPU multiplies several times faster than it selects."""

    pairs: Tensor  #: those of `Columns`
    second: Tensor  #: the second number's keys that stand for a column of the query's search
    first: Tensor
    seen: Tensor  #: both

    def added_to(self, bias: Tensor, gates: Tensor) -> Tensor:
        """To (L, B, heads, Q, K), from the gates (L, heads, GATES) of L layers. It changes only the keys `seen`."""
        pairs, second, first, seen = (each.to(gates.device) for each in self)
        digits, shares = torch.arange(10, device=gates.device), (_GAIN * gates.float()).log_softmax(2)
        passing = torch.logaddexp(shares[..., digits[:, None] + digits], shares[..., digits[:, None] - digits + 28])
        odds = (_LEAST_STOP - passing.expm1()).log() - passing  # of stopping
        by_key = torch.stack([passing, odds]).flatten(3).index_select(3, pairs.flatten()).unflatten(3, pairs.shape)
        passing, odds = (each.unbind(3) for each in by_key.transpose(2, 3)[..., None, :])
        passed = (second * passing[0]).addcmul(first, passing[1]).cumsum(4)
        return bias.addcmul(seen, passed).addcmul(second, odds[0]).addcmul(first, odds[1]).to(bias.dtype)
