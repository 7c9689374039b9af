"""Log-probabilities for each token of a text in which nobody has marked where the prompt ends.

Each token is scored as by `score`, with the numbers that have ended before it given, and its own emitted. No single
pass can do that, since a number is emitted for some tokens and given for the later ones.
"""

import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch

from numvalue.inference.rows import Row
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.layout import Layout

_MAY_GO_ON = re.compile(rb"[.,]?|[eE](?:[-+]|\xe2\x88?\x92?)?")  # the last is a minus sign, byte by byte


def echo_rows(model: Any, ids: list[int], spelled: Sequence[bytes]) -> list[Row]:
    """Rows whose completions are `ids[1:]`. A new one begins where the text shows that a number has ended.

    That is after the token that follows it, or later still: its value would tell that no digit comes after `12.`.
    """
    cuts = {1, len(ids)}
    if isinstance(config := model.config, NumValueConfig):
        numbers = Layout.read(model, torch.tensor([ids])).host
        for end, following in zip(numbers.ends.tolist(), [*numbers.starts.tolist(), len(ids)][1:], strict=True):
            # A row's prompt may hold the next number's <num>, but none of its digits.
            for cut in range(end + 1, min(following + config.num_token, len(ids)) + 1):
                if cut > following or not _MAY_GO_ON.fullmatch(b"".join(spelled[each] for each in ids[end:cut])):
                    cuts.add(cut)
                    break
    return [Row(ids[:start], ids[start:end]) for start, end in pairwise(sorted(cuts))]
