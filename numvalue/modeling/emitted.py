"""Place values for emitted digits: counted down from the number's length, which is known or predicted at `<num>`.

A *trail* (B, T, 4) has, for each token: its count of digits, whether it is the point, whether it ends a number's
places, and the count of whole digits if it is an emitted `<num>`. A place depends on no later token.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.modeling.places import PLACES
from numvalue.numerals import MINUS_SIGNS

_PASSED_OVER = list(f"\0 ,{MINUS_SIGNS}".encode())  # 0 pads the spellings


def trail_of(ids: Tensor, lengths: Tensor, spellings: Tensor, before: Tensor | None = None) -> Tensor:
    """`lengths` (B, T) is 0 but at an emitted `<num>`. `before` is the trail of the earlier tokens."""
    spelled = spellings[ids.clamp(max=len(spellings) - 1).to(spellings.device)]
    digit = (spelled >= ord("0")) & (spelled <= ord("9"))
    point = (spelled[..., 0] == ord(".")) & (spelled[..., 1:] == 0).all(-1)
    ends = ~point & ~(digit | torch.isin(spelled, spelled.new_tensor(_PASSED_OVER))).all(-1)
    trail = torch.stack([digit.sum(-1), point, ends, lengths.to(spellings.device)], -1)
    return trail if before is None else torch.cat([before, trail], 1)


def place_vectors(trail: Tensor, table: Tensor, last: int) -> Tensor:
    """(B, last, E) for the last tokens: the row of `table` for each emitted digit, and zero elsewhere."""
    digits, point, ends, lengths = trail.to(table.device).unbind(-1)
    start = (torch.arange(trail.shape[1], device=table.device) * (lengths > 0)).cummax(1).values

    def since_start(counts: Tensor) -> Tensor:
        sums = counts.cumsum(1)
        return sums - sums.gather(1, start)

    length, points = lengths.gather(1, start), since_start(point)
    whole = (length - since_start(digits)).clamp(min=0)
    decimal = PLACES - 1 + since_start(digits * (points > 0)).clamp(max=PLACES)
    placed = (digits > 0) & (length > 0) & (since_start(ends) == 0) & (points < 2)
    return F.embedding(torch.where(points > 0, decimal, whole)[:, -last:], table) * placed[:, -last:, None]
