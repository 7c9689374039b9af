"""Gaussian label smoothing (Zausinger et al., "Regress, Don't Guess", ICML 2025)."""

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor

from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch
from numvalue.losses.distances import gaussian
from numvalue.losses.vocabulary import Choice


@register("gce")
class GaussianCrossEntropy(Term):
    """Cross-entropy in which a number's target spreads to the values near it.

    It spreads only to tokens that are written like the label. From `7` to `Ġ8`, it would teach the model to put
    spaces inside its numbers.
    """

    replaces_cross_entropy = True
    choice: Choice

    @checked
    def __init__(
        self, *, sigma: NonNegativeFloat = 1.0, digit_level: bool = True, max_value: PositiveInt | None = None
    ) -> None:
        super().__init__()
        self.choice, self.sigma = Choice(digit_level, max_value), sigma

    def forward(self, batch: Batch) -> Tensor:
        digits = batch.digits(self.choice)
        alike = digits.table.alike(digits.members)
        target = gaussian(digits.offsets, self.sigma).masked_fill(alike < 0, -torch.inf).softmax(1)
        smoothed = -(target * digits.token_logs.gather(1, alike.clamp(min=0))).sum(1)
        changes = digits.weights.clamp(max=1) * (smoothed - batch.cross_entropy[digits.positions])
        return (batch.cross_entropy.sum() + changes.sum()) / max(len(batch.labels), 1)
