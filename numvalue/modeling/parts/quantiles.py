"""The quantile encoder, for numbers that are measurements: values that lie close together get like vectors.

It reads a value's rank among the training numbers, through sines and cosines as in Gorishniy et al., arXiv:2203.05556.
"""

import math

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.devices import upload
from numvalue.errors import NumValueError
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import NumberDigits, exact_bits, floats_of, from_bits
from numvalue.modeling.parts.encoders import register_encoder

_FREQUENCIES = 16


@register_encoder("quantile")
class QuantileEncoder(nn.Module):
    """`knots` quantiles give the rank by interpolation. The fastest wave has `resolution` half turns over all ranks."""

    knots: Tensor  #: `exact_bits` of the quantiles, on the scale of asinh. They are NaN until `fit`

    def __init__(self, config: NumValueConfig, knots: PositiveInt = 257, resolution: PositiveInt = 128) -> None:
        super().__init__()
        self.register_buffer("knots", exact_bits(np.full(knots, np.nan)))
        self.waves = math.pi * np.geomspace(1, resolution, _FREQUENCIES, dtype=np.float32)
        self.hidden = nn.Linear(2 + 2 * _FREQUENCIES, config.encoder_size)
        self.output = nn.Linear(config.encoder_size, config.embedding_size)

    @property
    def unfitted(self) -> bool:
        return bool(np.isnan(from_bits(self.knots)[0]))

    def fit(self, numbers: NumberDigits) -> None:
        if not len(values := _squashed(numbers)):
            raise NumValueError(
                "The quantile encoder found no number to fit to. Give it prompts with numbers, or use encoder='gru'."
            )
        self.knots.copy_(exact_bits(np.quantile(values, np.linspace(0, 1, len(self.knots)))))

    def forward(self, numbers: NumberDigits) -> Tensor:
        values, knots = _squashed(numbers), np.nan_to_num(from_bits(self.knots))
        distinct, first, ties = np.unique(knots, return_index=True, return_counts=True)
        rank = np.interp(values, distinct, (first + ties / 2) / len(knots))  # tied knots share their middle rank
        size = np.arcsinh((values - knots.mean()) / (knots.std() or 1))  # it still grows where the rank has ended
        rank, size, waves = (upload(each, self.knots.device, np.float32) for each in (rank, size, self.waves))
        angles = rank[:, None] * waves
        features = torch.cat([4 * rank[:, None] - 2, size[:, None], angles.sin(), angles.cos()], 1)
        return self.output(F.gelu(self.hidden(features.to(self.hidden.weight))))


def _squashed(numbers: NumberDigits) -> np.ndarray:
    """A signed logarithm, which is finite for every value."""
    squashed: np.ndarray = np.arcsinh(np.nan_to_num(floats_of(numbers)))
    return squashed
