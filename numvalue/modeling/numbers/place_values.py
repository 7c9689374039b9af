"""Place values: which place of its number each digit token holds.

A given number's places are read from its text. An emitted number has not ended yet, so its digits count down from
a length that comes with its `<num>`. That takes a *place history* (B, T, 4), which has for each token: its count of
digits, whether it is the point, whether it ends a number's places, and that length if it is an emitted `<num>`.
"""

import re
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.numerals import EXPONENT_GROUP, FRACTION_GROUP, OPENING_MARKS, WHOLE_GROUP

PLACES = 32  # for each part of a number; digits further out share the last one
PLACE_COUNT = 3 * PLACES
_PASSED_OVER = list(f"\0,{OPENING_MARKS}".encode())  # 0 pads the spellings


def digit_places(text: bytes, matches: Sequence[re.Match[bytes]], token_of_byte: np.ndarray) -> np.ndarray:
    """(3, K): each token with a digit of one of `matches`, the index of that match, and its last digit's place.

    Whole digits count from the units, decimals from the point, and the exponent's digits from its end. So the
    digits of `305.25e1` have the places 2, 1, 0, then `PLACES` and `PLACES + 1`, then `2 * PLACES`.
    """
    codes = np.frombuffer(text, np.uint8)
    is_digit = (codes >= ord("0")) & (codes <= ord("9"))
    digits_so_far = is_digit.cumsum()
    groups = (WHOLE_GROUP, FRACTION_GROUP, EXPONENT_GROUP)
    starts, ends = np.array([match.span(group) for match in matches for group in groups], np.int64).reshape(-1, 2).T
    sizes = ends - starts
    span = np.repeat(np.arange(len(sizes)), sizes)  # for each byte of each part
    from_left = np.arange(len(span)) - (sizes.cumsum() - sizes)[span]
    byte = starts[span] + from_left
    number, part = np.divmod(span, 3)
    place = np.where(part == 1, from_left, digits_so_far[ends[span] - 1] - digits_so_far[byte])
    found = np.stack([token_of_byte[byte], number, part * PLACES + place.clip(max=PLACES - 1)])[:, is_digit[byte]]
    return found[:, np.diff(found[0], append=-1) != 0]


def place_history(
    ids: Tensor, lengths: Tensor, spellings: Tensor, before: Tensor | None = None, document_starts: Tensor | None = None
) -> Tensor:
    """`lengths` (B, T) is 0 but at an emitted `<num>`. `before` is the history of the earlier tokens."""
    spelled = spellings[ids.clamp(max=len(spellings) - 1).to(spellings.device)]
    digit = (spelled >= ord("0")) & (spelled <= ord("9"))
    point = (spelled[..., 0] == ord(".")) & (spelled[..., 1:] == 0).all(-1)
    ends = ~point & ~(digit | torch.isin(spelled, spelled.new_tensor(_PASSED_OVER))).all(-1)
    if document_starts is not None:  # of packed documents
        ends |= document_starts.to(ends.device)
    history = torch.stack([digit.sum(-1), point, ends, lengths.to(spellings.device)], -1)
    return history if before is None else torch.cat([before, history], 1)


def place_vectors(history: Tensor, table: Tensor, last: int) -> Tensor:
    """(B, last, E) for the last tokens: the row of `table` for each emitted digit, and zero elsewhere. It is causal."""
    digits, point, ends, lengths = history.to(table.device).unbind(-1)
    start = (torch.arange(history.shape[1], device=table.device) * (lengths > 0)).cummax(1).values

    def since_start(counts: Tensor) -> Tensor:
        sums = counts.cumsum(1)
        return sums - sums.gather(1, start)

    length, points = lengths.gather(1, start), since_start(point)
    whole = (length - since_start(digits)).clamp(min=0)
    decimal = PLACES - 1 + since_start(digits * (points > 0)).clamp(max=PLACES)
    placed = (digits > 0) & (length > 0) & (since_start(ends) == 0) & (points < 2)
    return F.embedding(torch.where(points > 0, decimal, whole)[:, -last:], table) * placed[:, -last:, None]
