"""The mixture head: the next number's distribution, from one state and with no digit written.

It is a mixture of logistic distributions over z = 2 asinh((x - center) / (2 scale)). Near the center that is the
standardised value, and far from it a logarithm, so that no outlier and no unit can swamp the loss.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt
from scipy.special import expit, logsumexp
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.devices import upload
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import NumberDigits, exact_bits, floats_of, from_bits
from numvalue.modeling.parts.embedding import with_rms
from numvalue.modeling.parts.heads import register_head

_LEAST_SCALE = 0.003  # or else a value that recurs, such as a cap, would drive the likelihood without end
_BISECTIONS = 40


@register_head("mixture")
class MixtureHead(nn.Module):
    """Its loss is the negative log-likelihood of z, plus `squared_error` times that error of the mean."""

    unit: Tensor  #: `exact_bits` of the center and the scale, which are 0 and 1 until `fit`

    def __init__(
        self, config: NumValueConfig, components: PositiveInt = 8, squared_error: NonNegativeFloat = 2.0
    ) -> None:
        super().__init__()
        self.squared_error = squared_error
        self.register_buffer("unit", exact_bits(np.array([0.0, 1.0])))
        self.linear = nn.Linear(config.state_size, 3 * components)
        with torch.no_grad():
            self.linear.weight.mul_(0.1)
            self.linear.bias.view(3, -1)[1] = torch.linspace(-1, 1, components + 2)[1:-1]

    def fit(self, numbers: NumberDigits) -> None:
        values = floats_of(numbers)
        if len(values := values[np.isfinite(values)]):
            low, center, high = np.quantile(values, [0.05, 0.5, 0.95])
            self.unit.copy_(exact_bits(np.array([center, (high - low) / 3.3 or np.ptp(values) or 1])))

    def forward(self, states: Tensor) -> Tensor:
        """(N, 3, components): the logarithms of the weights, and the means and scales in units of z."""
        weights, means, scales = self.linear(with_rms(states, 1.0)).float().unflatten(1, (3, -1)).unbind(1)
        return torch.stack([weights.log_softmax(1), means, F.softplus(scales - 1) + _LEAST_SCALE], 1)

    def loss(self, prediction: Tensor, numbers: NumberDigits) -> Tensor:
        weights, means, scales = prediction.unbind(1)
        z = upload(_to_z(floats_of(numbers), from_bits(self.unit)), prediction.device, np.float32).to(prediction)
        away = (z[:, None] - means) / scales
        likelihood = (weights + F.logsigmoid(away) + F.logsigmoid(-away) - scales.log()).logsumexp(1)
        return self.squared_error * ((weights.exp() * means).sum(1) - z).square() - likelihood


def _to_z(values: np.ndarray, unit: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        z: np.ndarray = 2 * np.arcsinh(np.nan_to_num((values - unit[0]) / (2 * unit[1])))
    return z


class Mixtures(NamedTuple):
    """What the head predicts for N numbers. Its methods take and give values, not z.

    A level is given by its log-odds, which keep their precision far out in the tails.
    """

    log_weights: np.ndarray  #: (N, components), as are the next two
    means: np.ndarray
    scales: np.ndarray
    unit: np.ndarray

    @classmethod
    def of(cls, prediction: Tensor, head: MixtureHead) -> Self:
        weights, means, scales = prediction.cpu().double().numpy().swapaxes(0, 1)
        return cls(weights - logsumexp(weights, 1, keepdims=True), means, scales, from_bits(head.unit))

    def row(self, index: int) -> Self:
        return type(self)(self.log_weights[index, None], self.means[index, None], self.scales[index, None], self.unit)

    @property
    def centers(self) -> np.ndarray:
        """(N, components): each component's median."""
        return self._to_values(self.means)

    def quantiles(self, log_odds: np.ndarray) -> np.ndarray:
        """(N, Q) at the levels (Q,). Each lies between the least and the greatest of the components' own."""
        weights, means, scales = (each[:, None] for each in (np.exp(self.log_weights), self.means, self.scales))
        own, side = means + scales * log_odds[:, None], np.where(log_odds > 0, -1, 1)
        low, high, tail = own.min(2), own.max(2), expit(-abs(log_odds))
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            mass = (weights * expit(side[:, None] * (middle[..., None] - means) / scales)).sum(2)
            short = side * (mass - tail) < 0
            low, high = np.where(short, middle, low), np.where(short, high, middle)
        return self._to_values((low + high) / 2)

    def _to_values(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            values: np.ndarray = np.nan_to_num(self.unit[0] + 2 * self.unit[1] * np.sinh(z / 2))
        return values
