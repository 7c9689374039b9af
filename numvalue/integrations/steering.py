"""Text generation for the harness, whose contexts may end in spaces and whose stop strings know nothing of `<num>`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from numvalue.inference.spelling import spacing_tokens


class Steering:
    """A logits processor. Each row first writes the `spaces` that were cut from its context, and ends at a stop string.

    The spaces are cut since `<num>`, and most words' tokens, begin before a space.
    """

    def __init__(self, harness: Any, width: int, spaces: Sequence[int], stops: Sequence[str]) -> None:
        self.harness, self.width, self.spaces, self.stops = harness, width, spaces, [each for each in stops if each]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for row, (tokens, spaces) in enumerate(zip(ids[:, self.width :].tolist(), self.spaces, strict=True)):
            text = self._text(tokens)
            if (owed := spaces - len(text)) > 0:
                allowed = spacing_tokens(self.harness.spelled, owed, tokens, self.harness.model.config)
            elif any(stop in text[spaces:] for stop in self.stops):
                allowed = [self.harness.eot_token_id]
            else:
                continue
            kept = scores[row, allowed].clamp(min=torch.finfo(scores.dtype).min / 2)
            scores[row] = -math.inf
            scores[row, allowed] = kept
        return scores

    def without_spaces(self, ids: Tensor) -> Tensor:
        """What `generate()` returned, as if the spaces had stood in the context."""
        rows, tokenizer = [], self.harness.tokenizer
        for tokens, spaces in zip(ids[:, self.width :].tolist(), self.spaces, strict=True):
            counts = (count for count in range(len(tokens)) if len(self._text(tokens[:count])) >= spaces)
            count = next(counts, len(tokens))
            while count < len(tokens) and self._text(tokens[:count]).endswith("\ufffd"):  # part of a character
                count += 1
            begun = tokenizer.encode(self._text(tokens[:count])[spaces:], add_special_tokens=False)
            rows.append(begun + tokens[count:])
        longest = max(map(len, rows))
        padded = [row + [self.harness.eot_token_id] * (longest - len(row)) for row in rows]
        return torch.cat([ids[:, : self.width], ids.new_tensor(padded)], 1)

    def _text(self, tokens: list[int]) -> str:
        spelled = self.harness.spelled
        return b"".join(spelled[each] for each in tokens if each < len(spelled)).decode(errors="replace")
