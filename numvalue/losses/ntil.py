"""NTIL and its EMD-only form (Fei et al., "Advancing Sequential Numerical Prediction", ACL 2025)."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from torch import Tensor

from numvalue.devices import refuse_mps
from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch, Digits, divide
from numvalue.losses.runs import Places, places_of

_GREATEST = 1e15  # of a place weight or a gradient: a sum of their squares still fits a float32


@register("ntil")
class NumericalTokenIntegrity(Term):
    """The mean over all rows of the digits' distance, weighted by place, and of two errors of whole numbers."""

    default_weight = 0.3
    rescaled = True

    @checked
    def __init__(
        self,
        *,
        digit_alpha: NonNegativeFloat = 1.0,
        abs_alpha: NonNegativeFloat = 0.2,
        mag_alpha: NonNegativeFloat = 0.2,
        digit_exp: PositiveFloat = 1.2,
        tau: PositiveFloat = 0.1,
        noise_scale: NonNegativeFloat = 0.01,
    ) -> None:
        super().__init__()
        self.digit_alpha, self.abs_alpha, self.mag_alpha = digit_alpha, abs_alpha, mag_alpha
        self.digit_exp, self.tau, self.noise_scale = digit_exp, tau, noise_scale

    def forward(self, batch: Batch) -> Tensor:
        refuse_mps(batch.device, "This digit loss")
        digits = batch.digits()
        kept, rows = digits.weights > 0, batch.rows[digits.positions]
        places = places_of(batch, digits, kept=kept)
        logits = digits.logits.double()
        if logits.requires_grad:
            # A wrong digit in a long number has a slope of up to 10^k, which no logit's dtype can hold.
            limit = min(_GREATEST, torch.finfo(batch.source.dtype).max / 4)
            logits = logits.clone()
            logits.register_hook(lambda gradient: gradient.clamp(-limit, limit))

        def mean(losses: Tensor, counted: Tensor) -> Tensor:
            """Within each row, and then over all rows."""
            counts = rows.new_zeros(batch.targets.shape[0]).index_add(0, rows, counted.long())
            return divide(losses * digits.weights * counted, counts[rows]).sum() / max(len(counts), 1)

        place_weights = (self.digit_exp ** places.right.double()).clamp(max=_GREATEST)
        total = self.digit_alpha * mean(place_weights * (logits.softmax(1) * digits.offsets.abs()).sum(1), kept)
        if self.abs_alpha or self.mag_alpha:
            total = total + mean(self._number_errors(logits, digits, places), kept & (places.left == 0))
        return total.to(batch.dtype)

    def _number_errors(self, logits: Tensor, digits: Digits, places: Places) -> Tensor:
        """(N,) for each digit's number. Its digits are the top ones, with the gradient of a Gumbel-softmax."""
        if self.noise_scale:
            logits = logits - self.noise_scale * torch.empty_like(logits).exponential_().clamp(min=1e-300).log()
        soft = ((logits / self.tau).softmax(1) * digits.values).sum(1)
        chosen = digits.values[logits.argmax(1)] + (soft - soft.detach())
        powers, one = places.scales()
        error = places.total((chosen - digits.targets) * powers)  # digit by digit, so a last wrong one is not lost
        lesser = torch.where(error < 0, places.total(chosen * powers), places.total(digits.targets * powers)) + one
        distance = error.abs()
        return self.abs_alpha * distance / (lesser + distance) + self.mag_alpha * (distance / lesser).log1p()


@register("emd")
class EarthMovers(NumericalTokenIntegrity):
    """NTIL's distance of digits alone."""

    @checked
    def __init__(self, *, digit_exp: PositiveFloat = 1.0) -> None:
        super().__init__(abs_alpha=0, mag_alpha=0, digit_exp=digit_exp)
