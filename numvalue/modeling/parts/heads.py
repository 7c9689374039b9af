"""Heads: modules that predict something of a number from the state h just before its `<num>`."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.modeling_utils import PreTrainedModel, local_torch_dtype

from numvalue.devices import upload
from numvalue.errors import NumValueError
from numvalue.losses.base import RESERVED, TERMS
from numvalue.losses.composite import by_name, checked_weight
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import NumberDigits, past_limits
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.parts.embedding import ZeroGradients
from numvalue.modeling.parts.encoders import ModuleClass, Registry
from numvalue.modeling.workarounds import eager

_HEADS = Registry("head", "forward", "loss")
_TAKEN = ("encoder", "projection", "attention", *RESERVED)  # by our own parts and terms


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

    def loss(self, prediction: Tensor, layout: Layout) -> Tensor:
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
        return (losses.sum() + prediction[:0].sum()).float()  # a gradient, whatever `loss` does

    def _check(self, method: str, result: Any, count: int, shape: str) -> None:
        leading = getattr(result, "shape", ())[: 2 if method == "loss" else 1]
        if not (isinstance(result, Tensor) and result.is_floating_point() and leading == (count,)):
            found = f"{result.dtype} of shape {tuple(result.shape)}" if isinstance(result, Tensor) else type(result)
            raise NumValueError(
                f"The {method} of the head {self.name!r} returned {found} for N = {count} numbers. "
                f"Return one float tensor of shape {shape}."
            )
