"""DIST2 (Chung et al., "Teaching Metric Distance to Discrete Autoregressive Language Models", ICLR 2026)."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch, divide
from numvalue.losses.distances import CostTable, check_cost
from numvalue.losses.runs import places_of
from numvalue.losses.vocabulary import Choice


@register("dist2")
class DistanceTarget(Term):
    """The KL divergence from a target that falls off with the squared distance, or with any `cost`."""

    default_weight = 0.1
    choice: Choice

    @checked
    def __init__(
        self,
        *,
        tau: PositiveFloat = 1.0,
        softmax: Literal["digits", "full"] = "digits",
        place_weights: bool = True,
        cost: CostTable | None = None,
        digit_level: bool = True,
        max_value: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        self.choice, self.needs_mass = Choice(digit_level, max_value), softmax == "full"
        self.tau, self.place_weights, self.cost = tau, place_weights, cost

    def check(self, values: Tensor) -> None:
        check_cost(self.cost, values)

    def forward(self, batch: Batch) -> Tensor:
        digits = batch.digits(self.choice)
        kept = digits.weights > 0
        costs = digits.offsets.square() if self.cost is None else digits.values.new_tensor(self.cost)[digits.slots]
        target = (-costs / self.tau).softmax(1)
        logs = digits.merge(digits.token_logs) if self.needs_mass else digits.logits.log_softmax(1)
        losses = digits.weights * (target.xlogy(target) - target * logs).sum(1)
        if self.place_weights:
            losses = losses * (places_of(batch, digits, kept=kept).right + 1)
        return divide(losses.sum(), kept.sum())
