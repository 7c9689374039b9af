"""SMMD, a smoothed maximum mean discrepancy over number tokens (arXiv:2606.27731)."""

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch
from numvalue.losses.distances import SquashFactor, distances, gaussian, squash
from numvalue.losses.vocabulary import Choice


@register("smmd")
class SmoothDiscrepancy(Term):
    """The size of the prediction's residual under a Gaussian kernel, and under that kernel's graph Laplacian."""

    default_weight = 0.3
    choice: Choice

    @checked
    def __init__(
        self,
        *,
        sigma: PositiveFloat = 2.0,
        squash_factor: SquashFactor | None = 9.0,
        digit_level: bool = True,
        max_value: PositiveInt | None = 999,
    ) -> None:
        super().__init__()
        self.choice, self.sigma, self.squash_factor = Choice(digit_level, max_value), sigma, squash_factor

    def forward(self, batch: Batch) -> Tensor:
        digits = batch.digits(self.choice)
        kernel = gaussian(squash(distances(digits.values), self.squash_factor), self.sigma).exp()
        degrees = kernel.sum(1)
        form = kernel + (degrees.diag() - kernel) / (2 * degrees.mean())
        residuals = digits.probabilities - digits.one_hot
        return digits.mean(((residuals @ form) * residuals).sum(1).clamp(min=0))
