"""The model's side of peft: what an adapter must know of it, and the guard against one that leaves out our parts."""

import warnings
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError

_REMEDY = (
    "Start again with peft.get_peft_model(model, numvalue.lora_config(model)), which takes LoraConfig's options. "
    "To train a saved adapter further, open it with numvalue.load."
)


class Origin:
    """What `attach` or `load` knew, and a model does not keep. An adapter is saved with it."""

    def __init__(self, revision: str | None = None, tokenizer: Any = None) -> None:
        self.revision, self.tokenizer = revision, tokenizer
        self.sample: dict[str, list[float]] = {}  #: of its weights, as they were then

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def origin(model: nn.Module) -> Origin:
    known: Origin = vars(model).setdefault("_numvalue_origin", Origin())
    return known


def prepare_adapter(model: Any, training: bool) -> None:
    """Called by each `forward`: peft changes a model in place, and does not tell it."""
    if "peft_config" in vars(model) or "peft_config" in vars(model.backbone):
        _prepare(model, training and torch.is_grad_enabled())


@torch.compiler.disable
def _prepare(model: Any, training: bool) -> None:
    head = model.get_output_embeddings()
    for copied in getattr(model.num_encoder, "modules_to_save", {}).values():
        copied.config = model.config  # peft copied it along, and it would miss later changes
    if (layer := getattr(head, "token_adapter", None)) is not None and "forward" not in vars(layer):
        layer.forward = partial(_logits, layer)
    if not training:
        return
    parts = {"the encoder": model.num_encoder, "the projection": model.num_projection, "the <num> output row": head}
    frozen = [name for name, part in parts.items() if not any(weight.requires_grad for weight in part.parameters())]
    if model.name_or_path:  # a numvalue checkpoint, whose parts may be trained already
        if frozen:
            warnings.warn(f"This adapter does not train {', '.join(frozen)}. If it should: {_REMEDY}", stacklevel=1)
    elif frozen:
        raise NumValueError(f"This adapter leaves {', '.join(frozen)} frozen and untrained. {_REMEDY}")
    elif not all(getattr(config, "numvalue", None) for config in vars(model).get("peft_config", {"": None}).values()):
        raise NumValueError(f"This adapter would be saved without what it takes to load it again. {_REMEDY}")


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
