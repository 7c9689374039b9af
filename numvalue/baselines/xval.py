"""xVal (Golkar et al., arXiv:2310.02989), and its signed-log form (Zausinger et al., arXiv:2411.02083)."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, Self

import torch
from pydantic import PositiveFloat, model_validator
from torch import Tensor, nn

from numvalue.baselines.one_token import FLOAT_WIDTH, Float64, Head, numbers_of, to_codes, to_floats

_RANGE = 5.0
_REACH = 1e9  # times `largest`: further out, a squared error would overflow


class XValHead(Head):
    code_width = FLOAT_WIDTH

    def __init__(self, rival: "XVal", config: Any) -> None:
        super().__init__(config)
        self.unit = None if rival.largest is None else rival.largest / _RANGE
        # Without it, a backbone that normalises its input would see only the sign.
        self.offset = nn.Parameter(torch.randn(config.embedding_size) * config.embedding_rms)
        size = config.state_size
        self.head = nn.Sequential(nn.Linear(size, size), nn.GELU(), nn.Linear(size, 1))

    def scaled(self, codes: Tensor) -> Tensor:
        values = to_floats(codes)
        return (values.sign() * values.abs().log1p() if self.unit is None else values / self.unit).float()

    def embed(self, codes: Tensor, token: Tensor) -> Tensor:
        return self.scaled(codes)[:, None].to(token) * token + self.offset

    def loss(self, states: Tensor, codes: Tensor) -> Tensor:
        return (self.head(states)[:, 0].float() - self.scaled(codes)).square()

    def predict(self, states: Tensor) -> Tensor:
        scaled = self.head(states)[:, 0].double()
        values = scaled.sign() * scaled.abs().expm1() if self.unit is None else scaled * self.unit
        return to_codes(values.nan_to_num())


class XVal(Float64):
    """The embedding of `[NUM]` is multiplied by s(x). `linear` maps `largest` to 5; `log` is sign(x) ln(1 + |x|)."""

    scaling: Literal["linear", "log"] = "linear"
    largest: PositiveFloat | None = None
    part = XValHead

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.scaling == "log" and self.largest is not None:
            raise ValueError("largest is for scaling: linear. Remove it")
        return self

    def fitted(self, texts: Callable[[], Sequence[str]]) -> Self:
        if self.scaling == "log" or self.largest is not None:
            return self
        sizes = (abs(float(number)) for text in texts() for number in numbers_of(text))
        return self.model_copy(update={"largest": max(filter(self.holds, sizes), default=0.0) or 1.0})

    def holds(self, value: float) -> bool:
        return super().holds(value) and (self.largest is None or abs(value) <= _REACH * self.largest)
