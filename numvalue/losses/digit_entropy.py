"""The Digit Entropy Loss (Zheng et al., "DEL: Digit Entropy Loss for Numerical Learning", 2026)."""

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.losses.base import Term, register
from numvalue.losses.batch import Batch, divide
from numvalue.losses.runs import Runs, flags_of


@register("del")
class DigitEntropy(Term):
    """Each digit's binary cross-entropy, weighted by its probability and by the label's place."""

    default_weight = 0.1

    def forward(self, batch: Batch) -> Tensor:
        digits = batch.digits()
        kept = digits.weights > 0
        binary = F.softplus(digits.logits * (1 - 2 * digits.one_hot))
        weights = digits.weights * _place_weights(batch, *flags_of(batch, digits, kept))[digits.positions]
        return divide((weights * (digits.probabilities * binary).sum(1)).sum(), 10 * kept.sum())


def _place_weights(batch: Batch, is_digit: Tensor, is_dot: Tensor) -> Tensor:
    """(M,) The digits of `123.45` weigh 6, 4, 2, 1.02^-2 and 1.02^-3. A dot before all digits is no point."""
    runs = Runs(batch, is_digit | is_dot)
    from_point = runs.so_far(is_dot & (runs.so_far(is_digit) > 0)) > 0
    whole = is_digit & ~from_point
    right = runs.total(whole.long()) - runs.so_far(whole)
    return torch.where(from_point, 1.02 ** -runs.so_far(from_point).to(batch.dtype), 2 * (right + 1))
