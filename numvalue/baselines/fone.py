"""FoNE (Zhou et al., arXiv:2502.09741): a cosine and a sine for each power of ten."""

from decimal import Decimal
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.baselines.one_token import Head, OneToken
from numvalue.errors import NumValueError

_MINUS = 5  # the sign is one more digit, 0 or 5, so that its cosine is 1 or -1


def features(codes: Tensor) -> Tensor:
    """(N, W) to (N, 2W): `cos(2πx/T), sin(2πx/T)`, smallest period first, and then the sign's pair.

    Each phase comes from the digits, so it is as exact for a long number as for a short one.
    """
    digits = codes[:, :-1].float()
    places = torch.arange(digits.shape[1], device=codes.device)
    shares = (0.1 ** (places - places[:, None] + 1).clamp(min=0)).triu()
    with torch.autocast(codes.device.type, enabled=False):
        return _circle(torch.cat([digits @ shares, codes[:, -1:] / 10], 1)).flatten(1)


def _circle(turns: Tensor) -> Tensor:
    return torch.stack([(2 * torch.pi * turns).cos(), (2 * torch.pi * turns).sin()], -1)


class FoNEHead(Head):
    def __init__(self, rival: "FoNE", config: Any) -> None:
        super().__init__(config)
        self.code_width = rival.width
        size = 2 * rival.width
        if not rival.linear and size > (room := min(config.embedding_size, config.state_size)):
            raise NumValueError(
                f"FoNE needs a width of {size} for these digits, but the backbone has {room}. "
                "In method.options, lower integer_digits and fraction_digits, or set linear: true."
            )
        self.into = nn.Linear(size, config.embedding_size, bias=False) if rival.linear else nn.Identity()
        self.norm = nn.LayerNorm(config.state_size)
        self.out = nn.Linear(config.state_size, size) if rival.linear else nn.Identity()

    def embed(self, codes: Tensor, token: Tensor) -> Tensor:
        vectors = self.into(features(codes).to(token))
        return token + F.pad(vectors, (0, token.shape[-1] - vectors.shape[-1]))

    def loss(self, states: Tensor, codes: Tensor) -> Tensor:
        return F.cross_entropy(self._logits(states).mT, codes, reduction="none").mean(1)

    def predict(self, states: Tensor) -> Tensor:
        return self._logits(states).argmax(-1)

    def _logits(self, states: Tensor) -> Tensor:
        """(N, W, 10)."""
        pairs = self.out(self.norm(states))[:, : 2 * self.code_width].float().unflatten(1, (-1, 2))
        digits = torch.arange(10, device=states.device)
        no_sign = F.pad((digits % _MINUS != 0)[None], (0, 0, self.code_width - 1, 0))
        return (pairs @ _circle(digits / 10).T).float().masked_fill(no_sign, -torch.inf)


class FoNE(OneToken):
    """The code is the digits, the last decimal first, and then the sign."""

    integer_digits: PositiveInt = 16
    fraction_digits: NonNegativeInt = 16
    linear: bool = True
    rounded = False
    part = FoNEHead

    @property
    def width(self) -> int:
        return self.integer_digits + self.fraction_digits + 1

    def code(self, number: str) -> str | None:
        whole, _, decimals = number.lstrip("-0").partition(".")
        digits = whole.zfill(self.integer_digits) + decimals.rstrip("0").ljust(self.fraction_digits, "0")
        return f"{digits[::-1]}{_MINUS * number.startswith('-')}" if len(digits) < self.width else None

    def value(self, code: str) -> Decimal | None:
        if len(code) != self.width:
            return None
        return Decimal((code[-1] != "0", tuple(map(int, code[-2::-1])), -self.fraction_digits))
