"""Heads: modules that predict something of a number from the state h just before its `<num>`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_utils import PreTrainedModel, local_torch_dtype

from numvalue.devices import upload
from numvalue.errors import NumValueError
from numvalue.losses.base import RESERVED, TERMS
from numvalue.losses.composite import by_name, checked_weight
from numvalue.modeling.compat import eager
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.embedding import Encoded, ZeroGradients, with_rms
from numvalue.modeling.encoders import ModuleClass, Registry
from numvalue.modeling.layout import Layout
from numvalue.modeling.places import PLACES
from numvalue.modeling.tops import TopPredictor, Tops
from numvalue.modeling.values import NumberDigits, past_limits

_HEADS = Registry("head", "forward", "loss")
_TAKEN = ("encoder", "projection", "attention", *RESERVED)  # by our own parts and terms


class Projected(NamedTuple):
    """What stands in for N emitted numbers. Where a length or a top is None, the true one is fed."""

    vectors: Tensor  #: (N, E) proj(h)
    length_logits: Tensor | None = None  #: (N, PLACES) for 1, 2, ... whole digits, with `emitted_places`
    tops: Tops | None = None  #: with `place_attention`

    @property
    def lengths(self) -> Tensor | None:
        return None if self.length_logits is None else self.length_logits.argmax(-1) + 1


class Projection(nn.Module):
    """The method's own head. proj(h) is a linear map of the normalised state, at the size of f(x).

    With `projection=False` it is one learned vector, and only the lengths depend on the state.
    Like every head, it uses its weights only in `forward`, where FSDP gathers them, and sees values only in `losses`.
    """

    def __init__(self, config: NumValueConfig) -> None:
        super().__init__()
        self.rms, size = config.value_rms, config.embedding_size
        self.linear = nn.Linear(config.state_size, size) if config.projection else None
        self.vector = None if config.projection else nn.Parameter(torch.randn(size))
        read = size if config.projection else config.state_size
        self.length = nn.Linear(read, PLACES) if config.emitted_places else None
        self.top = TopPredictor(config) if config.place_attention else None

    @eager
    def forward(self, states: Tensor, marks: Tensor | None = None) -> Projected:
        """From the state (N, H) and the marks of the token before each `<num>`. Zero stands for the start of a text."""
        states = read = with_rms(states, 1.0).to(next(self.parameters()))
        if self.linear is None:
            assert self.vector is not None
            vectors = with_rms(self.vector, self.rms).expand(len(states), -1)
        else:
            vectors = with_rms(self.linear(states), self.rms)
            read = vectors / self.rms
        logits = None if self.length is None else self.length(read)
        return Projected(vectors, logits, None if marks is None or self.top is None else self.top(states, marks))

    def losses(self, projected: Projected, layout: Layout, encoded: Encoded) -> dict[str, Tensor]:
        """Sums over the labelled numbers: the cosine distance of proj(h) from f(x), and the length's cross-entropy."""
        (vectors, logits, tops), sums, missed = projected, {}, []
        if layout.config.projection:
            distances = 1 - F.cosine_similarity(vectors.float(), encoded.vectors.detach().to(vectors.device).float())
            sums["rec"] = (distances * _taught(layout, encoded).to(vectors.device)).sum()
        if logits is not None:
            missed.append(F.cross_entropy(logits.float(), layout.lengths.to(logits.device) - 1, reduction="none"))
        if tops is not None:
            missed.append(tops.loss(layout.tops))
        if missed:
            sums["length"] = (torch.stack(missed) * (layout.labelled & layout.has_value).to(vectors.device)).sum()
        return sums


def register_head(name: str) -> Callable[[ModuleClass], ModuleClass]:
    """A class decorator that makes a module available as `heads={name: weight}`.

    The module is built as `cls(config, **options)`. Its `forward(states)` maps the states before N `<num>` tokens,
    (N, `config.state_size`), to a float tensor (N, ...). Its `loss(prediction, numbers)` gets that tensor's rows for
    the M labelled numbers, and their true values as `NumberDigits`, and returns (M,).
    """
    register = _HEADS.register(name)
    if not re.fullmatch(r"[\w-]+", name) or name in _TAKEN or hasattr(PreTrainedModel, f"num_{name}"):
        raise NumValueError(f"{name!r} cannot name a head. Use letters, digits, _ and -, and no name of the model's.")
    return register


def head_settings(config: NumValueConfig) -> dict[str, tuple[float, Callable[[], nn.Module]]]:
    """The weight of each of the config's `heads`, and what builds it. One that cannot be built is refused."""
    settings: dict[str, tuple[float, Callable[[], nn.Module]]] = {}
    for name, options in by_name(config.heads).items():
        if name in TERMS:
            raise NumValueError(f"{name!r} names a loss. Give it in losses, and give a head a name of its own.")
        weight = checked_weight(name, options.pop("weight", None), 1.0)
        settings[name] = weight, partial(_HEADS.find(name, options, "The options in heads"), config, **options)
    return settings


class RegisteredHead(nn.Module):
    """Holds a user's head, and spares it what the model knows best: dtypes, empty batches and unused weights."""

    def __init__(self, config: NumValueConfig, name: str) -> None:
        super().__init__()
        self.name, (self.loss_weight, make) = name, head_settings(config)[name]
        with local_torch_dtype(torch.float32):  # from_pretrained has set another, which would round its constants
            self.network: Any = make()

    @eager
    def forward(self, states: Tensor) -> Tensor:
        weights, count = list(self.parameters()), len(states)
        states = F.pad(states, (0, 0, 0, int(count == 0))).to(weights[0] if weights else torch.float32)
        prediction = self.network(states)
        self._check("forward", prediction, len(states), "(N, ...), with several predictions stacked")
        return (ZeroGradients.apply(prediction, *weights) if self.training else prediction)[:count]

    def losses(self, prediction: Tensor, layout: Layout, encoded: Encoded) -> dict[str, Tensor]:
        """The sum over the labelled numbers, computed in float32 or finer."""
        labelled = {at: value for at in np.flatnonzero(layout.host.labelled) if (value := layout.values[at])}
        problems = past_limits(labelled.values(), layout.config)
        taught = {at: value for at, value in labelled.items() if not problems[value]}
        losses = prediction[upload(list(taught), prediction.device, np.int64)]
        losses = losses.to(torch.promote_types(prediction.dtype, torch.float32))
        if values := list(taught.values()):
            with torch.autocast(prediction.device.type, enabled=False):
                losses = self.network.loss(losses, NumberDigits.of(values, prediction.device))
            self._check("loss", losses, len(values), "(N,), not a mean")
        return {self.name: (losses.sum() + prediction[:0].sum()).float()}  # a gradient, whatever `loss` does

    def _check(self, method: str, result: Any, count: int, shape: str) -> None:
        leading = getattr(result, "shape", ())[: 2 if method == "loss" else 1]
        if not (isinstance(result, Tensor) and result.is_floating_point() and leading == (count,)):
            found = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise NumValueError(
                f"The {method} of the head {self.name!r} returned {found} for N = {count} numbers. "
                f"Return one float tensor of shape {shape}."
            )


def _taught(layout: Layout, encoded: Encoded) -> Tensor:
    """(N,) bool: the labelled numbers that have a value within the limits."""
    return layout.labelled & encoded.readable.to(layout.labelled.device)
