"""BitTokens (Kreitner et al., arXiv:2510.06824): a number goes in and comes out as the bits of a float64."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.baselines.one_token import FLOAT_WIDTH, Float64, Head, to_codes, to_floats

_BITS = 64
_WEIGHT = 10.0


def bits(codes: Tensor) -> Tensor:
    """(N, 16) to (N, 64), the sign's first."""
    return (codes[..., None] >> _shifts(codes) & 1).flatten(1)


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(3, -1, -1, device=like.device)


class BitsHead(Head):
    code_width = FLOAT_WIDTH

    def __init__(self, rival: "BitTokens", config: Any) -> None:
        super().__init__(config)
        self.size = config.embedding_size
        # The paper pads the bits to the backbone's width. A narrower backbone gets a learned map of them.
        self.into = nn.Linear(2 * _BITS, self.size, bias=False) if self.size < 2 * _BITS else None
        if self.into is not None:
            nn.init.orthogonal_(self.into.weight)
        self.head = nn.Linear(config.state_size, _BITS)

    def embed(self, codes: Tensor, token: Tensor) -> Tensor:
        signs = 2 * torch.cat([bits(codes), bits(to_codes(1 / to_floats(codes)))], 1).to(token) - 1
        if self.into is not None:
            return self.into(signs)
        return F.pad(signs * (self.size / (2 * _BITS)) ** 0.5, (0, self.size - 2 * _BITS))

    def loss(self, states: Tensor, codes: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(self.head(states).float(), bits(codes).float(), reduction="none")
        return _WEIGHT * losses.mean(1)

    def predict(self, states: Tensor) -> Tensor:
        return ((self.head(states) > 0).long().unflatten(1, (-1, 4)) << _shifts(states)).sum(-1)


class BitTokens(Float64):
    part = BitsHead
