"""The two vectors that can stand at `<num>`: f(x), from the value, and proj(h), from the state before."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.modeling.backbone import spread
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.encoders import encoder_class
from numvalue.modeling.places import PLACE_COUNT, PLACES
from numvalue.modeling.values import NumberDigits, Numbers, past_limits
from numvalue.numerals import Numeral

logger = logging.getLogger(__name__)

_FALLBACK_NOTE = (
    "%d number(s) past the encoder's limits got the fallback vector in this batch. "
    "For later batches, see fallback_count in the output, the log or the results."
)


def _with_rms(vectors: Tensor, rms: float) -> Tensor:
    return (F.rms_norm(vectors.float(), vectors.shape[-1:], eps=1e-12) * rms).to(vectors.dtype)


class Encoded(NamedTuple):
    vectors: Tensor  #: (N, E) f(x), or the fallback
    readable: Tensor  #: (N,) bool, False for the fallback
    fallback_count: int  #: the numbers past the limits
    places: Tensor | None  #: (PLACE_COUNT, E) the vector of each place

    def placed(self, numbers: Numbers, given: Tensor, shape: torch.Size) -> Tensor:
        """(B, T, E) for `run_backbone`: f(x) at each `<num>`, and the places of the numbers that are `given` (N,).

        An emitted number gets none here: a whole digit's place tells how many digits are still to come.
        """
        vectors = spread(self.vectors, numbers.rows, numbers.starts, shape)
        if self.places is None or numbers.places is None:
            return vectors
        tokens, owners, places = numbers.places.to(vectors.device)
        added = F.embedding(places, self.places) * given.to(vectors.device)[owners, None]
        return vectors.flatten(0, 1).index_add(0, tokens, added.to(vectors)).view_as(vectors)


class _ZeroGradients(torch.autograd.Function):
    """Passes `vectors` on, and gives each of `weights` a gradient of zero."""

    @staticmethod
    def forward(ctx: Any, vectors: Tensor, *weights: Tensor) -> Tensor:
        ctx.forms = [{"size": each.shape, "dtype": each.dtype, "device": each.device} for each in weights]
        return vectors.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return gradient, *(torch.zeros(**form) for form in ctx.forms)


class ValueEmbedding(nn.Module):
    """f(x): the encoder's output, at `encoder_scale` times the size of the backbone's token embeddings."""

    anchor: Tensor  #: (E,) added before that scaling. It is zero unless the model had a gentle start

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("anchor", torch.zeros(config.embedding_size))
        self.network = encoder_class(config)(config, **config.encoder_options)
        self.fallback = nn.Parameter(torch.randn(config.embedding_size))
        self.places = nn.Embedding(PLACE_COUNT, config.embedding_size) if config.place_values else None
        if self.places is not None:
            nn.init.normal_(self.places.weight, std=config.embedding_rms / 2)
        self._warned = False

    @torch.compiler.disable  # it works on Python strings
    def forward(
        self,
        values: Sequence[Numeral | None],
        rows: Tensor | None = None,
        excused: Tensor | None = None,
    ) -> Encoded:
        """Every use of the weights is in here, since FSDP gathers them only for this call. None gets the fallback.

        A value past the limits is refused, with its row among `rows` (N,), unless the config allows the
        fallback or `excused` (N,) is set for it.
        """
        problems = past_limits(filter(None, values), self.config)
        distinct = [value for value, problem in problems.items() if problem is None]
        fallback_count = 0
        if len(distinct) < len(problems):
            fallback_count = self._report([problems[value] if value else None for value in values], rows, excused)
        device = self.fallback.device
        vectors = self.fallback[None]
        if distinct:
            encoded = self.network(NumberDigits.of(distinct, device))
            if encoded.shape != (len(distinct), self.config.embedding_size):
                raise NumValueError(
                    f"The {self.config.encoder} encoder returned shape {tuple(encoded.shape)} for {len(distinct)} "
                    f"numbers. Return one vector of config.embedding_size ({self.config.embedding_size}) for each."
                )
            vectors = torch.cat([vectors, encoded.to(vectors.dtype)])
        if self.training:  # DDP and FSDP wait for a gradient of each weight from each process
            vectors = _ZeroGradients.apply(vectors, *self.network.parameters())
        place_of: dict[Numeral | None, int] = {value: place for place, value in enumerate(distinct, 1)}
        picks = torch.tensor([place_of.get(value, 0) for value in values], dtype=torch.long, device=device)
        return Encoded(
            F.embedding(picks, _with_rms(vectors + self.anchor, self.config.value_rms)),
            picks > 0,
            fallback_count,
            None if self.places is None else self.places(torch.arange(PLACE_COUNT, device=device)),
        )

    def _report(self, problems: list[str | None], rows: Tensor | None, excused: Tensor | None) -> int:
        too_long = [index for index, problem in enumerate(problems) if problem]
        for index in too_long if self.config.overflow == "error" else ():
            if excused is None or not excused[index]:
                place = "" if rows is None else f"Row {int(rows[index])} of the batch: "
                raise NumValueError(f"{place}{problems[index]}")
        level = logging.DEBUG if self._warned else logging.WARNING
        logger.log(level, _FALLBACK_NOTE, len(too_long))
        self._warned = True
        return len(too_long)


class Projected(NamedTuple):
    vectors: Tensor  #: (..., E) proj(h)
    length_logits: Tensor | None  #: (..., PLACES) for 1, 2, ... whole digits, with `emitted_places`

    @property
    def lengths(self) -> Tensor:
        """(...) the predicted count of whole digits."""
        if self.length_logits is None:
            return self.vectors.new_zeros(self.vectors.shape[:-1], dtype=torch.long)
        return self.length_logits.argmax(-1) + 1


class Projection(nn.Module):
    """proj(h): a linear map of the normalised state, at the size of f(x)."""

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.rms = config.value_rms
        self.linear = nn.Linear(config.state_size, config.embedding_size)
        self.length = nn.Linear(config.embedding_size, PLACES) if config.emitted_places else None

    def forward(self, states: Tensor) -> Projected:
        """From (..., H). A zero state, which stands for the start of a text, gives the scaled bias."""
        vectors = _with_rms(self.linear(_with_rms(states, 1.0).to(self.linear.weight)), self.rms)
        return Projected(vectors, None if self.length is None else self.length(vectors / self.rms))
