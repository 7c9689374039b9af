"""Work-arounds for the libraries beneath us: transformers' versions, `torch.compile` and peft."""

from dataclasses import fields
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import CausalLMOutputWithPast

#: What models call their cache, as an argument and as an output.
CACHE = "cache" if any(field.name == "cache" for field in fields(CausalLMOutputWithPast)) else "past_key_values"
#: Keeps `torch.compile` out of a function and all that it calls: our shapes depend on the text.
eager: Any = torch.compiler.disable
#: The same for a function that calls the backbone, which is compiled. Mark its other helpers `eager`.
around_backbone: Any = partial(torch.compiler.disable, recursive=False)


def separate_decorators(backbone: Any) -> None:
    """Give each decorator around a `forward` its own copy of its code. That changes nothing but for `torch.compile`.

    It allows 8 graphs for each code object. Our hooks break the graph, so each decorator is compiled by itself, and
    one that transformers uses on several modules would spend its 8 on all of them together.
    """
    for kind in set(map(type, backbone.modules())):
        function = getattr(kind, "forward", None)
        while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
            _own_code(function)
            function = function.__wrapped__


@cache  # a second copy would lose the graphs of the first
def _own_code(function: FunctionType) -> None:
    function.__code__ = function.__code__.replace()


def of_any_size(tensor: Tensor, *dimensions: int) -> Tensor:
    """`tensor`, marked so that `torch.compile` spends no graph on the first sizes that it meets."""
    for dimension in dimensions:
        torch._dynamo.maybe_mark_dynamic(tensor, dimension)
    return tensor


def repacking_layers(model: Any) -> list[Any]:
    """bitsandbytes' 4-bit layers that a pass in eval mode would change for good, to a CPU kernel without a backward."""
    return [layer for layer in model.modules() if vars(layer).get("support_avx512bf16_for_cpu")]


def patch_peft(model: Any) -> None:
    """For each `forward` under an adapter: peft changes a model in place, and does not tell it."""
    for copied in getattr(model.num_encoder, "modules_to_save", {}).values():
        copied.config = model.config  # peft copied it along, and it would miss later changes
    layer = getattr(model.get_output_embeddings(), "token_adapter", None)
    if layer is not None and "forward" not in vars(layer):
        layer.forward = partial(_logits, layer)


def _logits(layer: Any, states: Tensor) -> Tensor:
    """The output layer with its trained rows. peft's own `forward` copies the whole matrix at every call."""
    names, base = layer.active_adapters, layer.base_layer
    if layer.merged or layer.disable_adapters or len(names) != 1 or names[0] not in layer.trainable_tokens_delta:
        return layer.forward_adapters(states, names)
    ids, rows = layer.token_indices[names[0]], layer.trainable_tokens_delta[names[0]]
    logits = base(states)
    bias = None if base.bias is None else base.bias[ids].to(rows)
    logits[..., ids] = F.linear(states.to(rows), rows, bias).to(logits)
    return logits
