"""f(x), the embedding of a number's value, and the table of place vectors."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.devices import upload
from numvalue.errors import NumValueError
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import NumberDigits, past_limits
from numvalue.modeling.numbers.place_values import PLACE_COUNT
from numvalue.modeling.parts.encoders import encoder_class
from numvalue.modeling.workarounds import eager
from numvalue.numerals import Numeral

logger = logging.getLogger(__name__)

_FALLBACK_NOTE = (
    "%d number(s) past the encoder's limits got the fallback vector in this batch. "
    "For later batches, see fallback_count in the output, the log or the results."
)


def with_rms(vectors: Tensor, rms: float) -> Tensor:
    return (F.rms_norm(vectors.float(), vectors.shape[-1:], eps=1e-12) * rms).to(vectors.dtype)


class Encoded(NamedTuple):
    vectors: Tensor  #: (N, E) f(x), or the fallback
    readable: Tensor  #: (N,) bool, False for the fallback
    fallback_count: int  #: the numbers past the limits
    places: Tensor | None  #: (PLACE_COUNT, E) the vector of each place


class ZeroGradients(torch.autograd.Function):
    """Passes `vectors` on, and gives each of `weights` a gradient of zero: DDP and FSDP wait for one of each."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, *weights: Tensor) -> Tensor:
        ctx.forms = [{"size": each.shape, "dtype": each.dtype, "device": each.device} for each in weights]
        return vectors.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(**form) for form in ctx.forms)


def _place_table(config: NumValueConfig) -> nn.Embedding:
    table = nn.Embedding(PLACE_COUNT, config.embedding_size)
    nn.init.normal_(table.weight, std=config.embedding_rms / 2)
    return table


class PlaceEmbedding(nn.Module):
    """What `num_token=False` leaves of the encoder: the place vectors, and zero for f(x)."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.places = _place_table(config)

    @eager
    def forward(self, values: Sequence[Numeral | None], *_: Tensor | None) -> Encoded:
        table = self.places(torch.arange(PLACE_COUNT, device=self.places.weight.device))
        return Encoded(table.new_zeros(len(values), table.shape[1]), table.new_zeros(len(values)).bool(), 0, table)


class ValueEmbedding(nn.Module):
    """f(x): the encoder's output, at `encoder_scale` times the size of the backbone's token embeddings."""

    anchor: Tensor  #: (E,) added before that scaling. It is zero unless the model had a gentle start

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("anchor", torch.zeros(config.embedding_size))
        self.network = encoder_class(config)(config, **config.encoder_options)
        self.fallback = nn.Parameter(torch.randn(config.embedding_size))
        self.places = _place_table(config) if config.place_values else None
        self._warned = False

    @eager
    def forward(
        self,
        values: Sequence[Numeral | None],
        rows: Tensor | None = None,
        allow_fallback: Tensor | None = None,
        given: Tensor | None = None,
    ) -> Encoded:
        """Every use of the weights is in here, since FSDP gathers them only for this call. None gets the fallback.

        A value past the limits is refused, with its row among `rows` (N,), unless the config allows the
        fallback or `allow_fallback` (N,) is set for it. `value_dropout` draws among those that `given` (N,) marks.
        """
        problems = past_limits(filter(None, values), self.config)
        distinct = [value for value, problem in problems.items() if problem is None]
        fallback_count = 0
        if len(distinct) < len(problems):
            fallback_count = self._report([problems[each] if each else None for each in values], rows, allow_fallback)
        device = self.fallback.device
        vectors = self.fallback[None]
        if distinct:
            if getattr(self.network, "unfitted", False) is True:
                raise NumValueError(
                    f"The {self.config.encoder} encoder has not been fitted. "
                    "First call model.fit_numbers(texts) with the training prompts."
                )
            encoded = self.network(NumberDigits.of(distinct, device))
            if encoded.shape != (len(distinct), self.config.embedding_size):
                raise NumValueError(
                    f"The {self.config.encoder} encoder returned shape {tuple(encoded.shape)} for {len(distinct)} "
                    f"numbers. Return one vector of config.embedding_size ({self.config.embedding_size}) for each."
                )
            vectors = torch.cat([vectors, encoded.to(vectors.dtype)])
        if self.training:
            vectors = ZeroGradients.apply(vectors, *self.network.parameters())
        place_of: dict[Numeral | None, int] = {value: place for place, value in enumerate(distinct, 1)}
        picks = upload([place_of.get(value, 0) for value in values], device, np.int64)
        if self.training and self.config.value_dropout and given is not None:
            dropped = torch.rand(len(picks), device=device) < self.config.value_dropout
            picks = picks.masked_fill(dropped & given.to(device), 0)
        return Encoded(
            F.embedding(picks, with_rms(vectors + self.anchor, self.config.value_rms)),
            picks > 0,
            fallback_count,
            None if self.places is None else self.places(torch.arange(PLACE_COUNT, device=device)),
        )

    def _report(self, problems: list[str | None], rows: Tensor | None, allow_fallback: Tensor | None) -> int:
        too_long = [index for index, problem in enumerate(problems) if problem]
        for index in too_long if self.config.overflow == "error" else ():
            if allow_fallback is None or not allow_fallback[index]:
                place = "" if rows is None else f"Row {int(rows[index])} of the batch: "
                raise NumValueError(f"{place}{problems[index]}")
        level = logging.DEBUG if self._warned else logging.WARNING
        logger.log(level, _FALLBACK_NOTE, len(too_long))
        self._warned = True
        return len(too_long)
