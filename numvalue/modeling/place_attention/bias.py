"""Place attention's bias, and the one way in which it reaches any backbone.

The bias travels down as a keyword, as transformers passes on those for its attention functions. A hook on each
attention layer takes it out and adds it to that layer's mask. So sliding windows and padding stay as the backbone made
them, and a layer that gradient checkpointing runs again finds the bias among its own arguments.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.modeling.workarounds import CACHE

KEYWORD = "numvalue_bias"
GAIN = 10  #: the tables are stored this much smaller, so that they learn this much faster than other weights
_IMPLEMENTATIONS = ("eager", "sdpa")  # those that take a mask of any values


class Bias(NamedTuple):
    """For Q queries, which are the last of K keys. Each pair falls into one of C buckets.

    The heads come in groups. A group shares its buckets, so nothing of size Q x K is kept for each head or layer.
    """

    buckets: tuple[Tensor, ...]  #: for each group (B, 1, Q, K). Bucket 0 has no bias
    heads: tuple[int, ...]  #: the size of each group
    offsets: Tensor  #: (B, H, Q, C) the part that is not learned
    tables: Tensor  #: (layers, H, 1, C)
    apart: Tensor | None = None  #: in packed rows, (B, 1, Q, K) bool: the pairs from two documents

    def of_layer(self, layer: Tensor, states: Tensor) -> Tensor:
        """(B, H, Q, K), from the layer's index (1,) and its input, for the device and the dtype."""
        layer = layer.to(self.tables.device, non_blocking=True)
        table = self.offsets.to(states.device).add(self.tables.index_select(0, layer).to(states.device), alpha=GAIN)
        groups = zip(table.to(states.dtype).split(self.heads, 1), self.buckets, self.heads, strict=True)
        bias = torch.cat([each.gather(3, at.to(each.device).expand(-1, size, -1, -1)) for each, at, size in groups], 1)
        return bias if self.apart is None else bias.masked_fill(self.apart.to(bias.device), -torch.inf)


def attention_layers(backbone: nn.Module) -> list[Any]:
    """Its causal self-attention modules."""
    return [each for each in backbone.modules() if vars(each).get("is_causal") and hasattr(each, "layer_idx")]


def check_implementation(backbone: Any) -> None:
    if (implementation := backbone.config.get_text_config()._attn_implementation) not in _IMPLEMENTATIONS:
        raise NumValueError(
            f"{implementation} takes no bias, which place attention needs. "
            "Set attn_implementation to 'sdpa' or 'eager'."
        )


def connect(backbone: nn.Module) -> list[Any]:
    """Hook the layers, and return the handles. A call without a bias runs as before."""
    handles = []
    for layer in attention_layers(backbone):
        index = torch.tensor([layer.layer_idx], device="cpu")  # for an int, torch.compile makes a graph for each layer
        handles.append(layer.register_forward_pre_hook(partial(_add_to_mask, index), with_kwargs=True))
    return handles


def _add_to_mask(index: Tensor, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if KEYWORD not in kwargs:
        return None
    kwargs = dict(kwargs)
    bias = kwargs.pop(KEYWORD).of_layer(index, args[0] if args else kwargs["hidden_states"])
    mask, (queries, keys), first = kwargs["attention_mask"], bias.shape[2:], 0
    cache = kwargs.get(CACHE, kwargs.get("layer_past"))
    if cache is not None and (mask is None or mask.shape[-1] != keys):  # it may slide, or have room to spare
        width, first = cache.get_mask_sizes(queries, layer.layer_idx)
        bias = F.pad(bias, (-first, first + width - keys))
    if mask is None:  # SDPA would have made a causal one
        mask = bias.new_ones(bias.shape[2:], dtype=torch.bool).tril(keys - queries - first)
    kwargs["attention_mask"] = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    return args, kwargs
