"""Place values: which place of its number each digit token holds."""

import re
from collections.abc import Sequence

import numpy as np

from numvalue.numerals import EXPONENT_GROUP, FRACTION_GROUP, WHOLE_GROUP

PLACES = 32  # for each part of a number; digits further out share the last one
PLACE_COUNT = 3 * PLACES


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
