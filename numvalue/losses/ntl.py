"""The Number Token Loss in its four forms (Zausinger et al., "Regress, Don't Guess", ICML 2025)."""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch, Digits, divide
from numvalue.losses.distances import CostTable, SquashFactor, check_cost, distances, gaussian, squash
from numvalue.losses.runs import places_of
from numvalue.losses.vocabulary import Choice

Reduction = Literal["mean", "sum", "none"]
_PENALTIES = {
    "mse": torch.square,
    "mae": torch.abs,
    "huber": lambda errors: F.huber_loss(errors, torch.zeros_like(errors), reduction="none"),
}


class NumberTokenLoss(Term):
    """What the forms share: reweighing, weights and the reduction."""

    default_weight = 0.3
    choice: Choice

    def __init__(self, choice: Choice, reweigh: bool, reduction: Reduction) -> None:
        super().__init__()
        self.choice, self.needs_mass, self.reduction = choice, reweigh, reduction

    def losses(self, batch: Batch, digits: Digits) -> tuple[Tensor, Tensor, Tensor | float]:
        """(N,) losses, (N,) their weights, and the greatest loss that there can be."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        digits = batch.digits(self.choice)
        losses, weights, greatest = self.losses(batch, digits)
        if self.needs_mass:
            mass = digits.mass
            losses = mass * losses + 1.01 * greatest * (1 - mass)
        losses = weights * losses
        if self.reduction == "none":
            places = (batch.rows[digits.positions], batch.columns[digits.positions])
            return losses.new_zeros(batch.targets.shape).index_put(places, losses)
        return losses.sum() if self.reduction == "sum" else divide(losses.sum(), weights.sum())


@register("ntl_was")
class Wasserstein(NumberTokenLoss):
    """The expected cost of the predicted value. Uniform logits and the label 0 give 4.5."""

    @checked
    def __init__(
        self,
        *,
        cost: CostTable | None = None,
        modulus: PositiveFloat | None = None,
        squash_factor: SquashFactor | None = None,
        reweigh: bool = False,
        digit_level: bool = True,
        max_value: PositiveInt | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(Choice(digit_level, max_value), reweigh, reduction)
        if cost is not None and modulus is not None:
            raise NumValueError("The loss ntl_was takes cost or modulus, not both. Remove one.")
        self.cost, self.modulus, self.squash_factor = cost, modulus, squash_factor

    def check(self, values: Tensor) -> None:
        check_cost(self.cost, values)

    def losses(self, batch: Batch, digits: Digits) -> tuple[Tensor, Tensor, Tensor]:
        table = distances(digits.values) if self.cost is None else digits.values.new_tensor(self.cost)
        if self.modulus is not None:
            table = torch.minimum(table % self.modulus, -table % self.modulus)
        table = squash(table, self.squash_factor)
        return (digits.probabilities * table[digits.slots]).sum(1), digits.weights, table.max()


@register("ntl_dot")
class DotProduct(NumberTokenLoss):
    """A penalty on the error of the expected value."""

    @checked
    def __init__(
        self,
        *,
        penalty: Literal["mse", "mae", "huber"] = "mse",
        reweigh: bool = False,
        digit_level: bool = True,
        max_value: PositiveInt | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(Choice(digit_level, max_value), reweigh, reduction)
        self.penalty = penalty

    def losses(self, batch: Batch, digits: Digits) -> tuple[Tensor, Tensor, Tensor]:
        penalty, errors = _PENALTIES[self.penalty], (digits.probabilities * digits.offsets).sum(1)
        return penalty(errors), digits.weights, penalty(digits.values[-1] - digits.values[0])


@register("ntl_cdf")
class CumulativeDistance(NumberTokenLoss):
    """The area between the predicted distribution function and the target's, which `sigma` smooths."""

    @checked
    def __init__(
        self,
        *,
        sigma: NonNegativeFloat = 0.0,
        reweigh: bool = False,
        digit_level: bool = True,
        max_value: PositiveInt | None = None,
        reduction: Reduction = "mean",
    ) -> None:
        super().__init__(Choice(digit_level, max_value), reweigh, reduction)
        self.sigma = sigma

    def losses(self, batch: Batch, digits: Digits) -> tuple[Tensor, Tensor, Tensor]:
        # Summed from the top: the wide gaps lie there, and would magnify the rounding of a sum near 1.
        excess = digits.probabilities - gaussian(digits.offsets, self.sigma).softmax(1)
        above = excess.flip(1).cumsum(1).flip(1)[:, 1:]
        return (above.abs() * digits.values.diff()).sum(1), digits.weights, digits.values[-1] - digits.values[0]


@register("ntl_number")
class WholeNumber(NumberTokenLoss):
    """The relative error of the number that the expected digits spell. It stands at the number's first digit."""

    @checked
    def __init__(self, *, float_level: bool = False, reweigh: bool = False, reduction: Reduction = "mean") -> None:
        super().__init__(Choice(), reweigh, reduction)
        self.float_level = float_level

    def losses(self, batch: Batch, digits: Digits) -> tuple[Tensor, Tensor, float]:
        places = places_of(batch, digits, across_dots=self.float_level)
        powers, one = places.scales()
        predicted = places.total((digits.probabilities * digits.values).sum(1) * powers)
        true = places.total(digits.targets * powers)
        losses = (predicted - true).abs() / (predicted + true + torch.finfo(torch.float32).eps * one)
        return losses.to(batch.dtype), digits.weights * (places.left == 0), 1.0
