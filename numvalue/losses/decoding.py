"""Expected-value decoding of digits."""

from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessor

from numvalue.losses.vocabulary import Choice, Vocabulary


class ExpectedValueProcessor(LogitsProcessor):
    """Where the top token is a digit, leaves only the digit nearest to the expected value.

    That digit is written like the top token, with or without a space, and takes its score. A token that an
    earlier processor has ruled out is never chosen.
    """

    def __init__(self, tokenizer: Any, *, digit_level: bool = True, max_value: int | None = None) -> None:
        self._vocabulary, self._choice = Vocabulary.of(tokenizer), Choice(digit_level, max_value)
        self._vocabulary.numbers(self._choice, torch.device("cpu"))  # refuses a tokenizer without digits

    def expected_value(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """For `logits` (..., V): the expected value among the number tokens, and their probability, each (...)."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        mass = logits.softmax(-1)[..., self._vocabulary.numbers(self._choice, logits.device).ids].sum(-1)
        return self._value(logits), mass

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        table = self._vocabulary.numbers(self._choice, scores.device)
        best, top = scores.max(1)
        members = table.member[top.clamp(max=len(table.member) - 1)]
        alike = table.alike(members.clamp(min=0))
        candidates = table.ids[alike]
        barred = (alike < 0) | scores.gather(1, candidates).isneginf()
        distances = (table.values - self._value(scores.float())[:, None]).abs().masked_fill(barred, torch.inf)
        chosen = candidates.gather(1, distances.argmin(1, keepdim=True))
        forced = torch.full_like(scores, -torch.inf).scatter(1, chosen, best[:, None])
        return torch.where(members[:, None] >= 0, forced, scores)

    def _value(self, logits: Tensor) -> Tensor:
        table = self._vocabulary.numbers(self._choice, logits.device)
        return (logits[..., table.ids].softmax(-1) * table.values[table.slots].to(logits.dtype)).sum(-1)
