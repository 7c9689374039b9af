"""Place attention's bias, and the one way in which it reaches any backbone.

The bias travels down as a keyword, as transformers passes on those for its attention functions. A hook on each
attention layer takes it out and adds it to that layer's mask. So sliding windows and padding stay as the backbone made
them, and a layer that gradient checkpointing runs again finds the bias among its own arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.modeling.place_attention.blocks import BlockedMask
from numvalue.modeling.place_attention.chains import Search
from numvalue.modeling.workarounds import CACHE, eager

KEYWORD = "numvalue_bias"
GAIN = 10  #: the tables are stored this much smaller, so that they learn this much faster than other weights
_IMPLEMENTATIONS = ("eager", "sdpa")  # those that take a mask of any values


class Bias(NamedTuple):
    """For Q queries among K keys. Each pair falls into one of C buckets.

    The heads come in groups. A group shares its buckets, so nothing of size Q x K is kept for each head or layer.
    """

    buckets: tuple[Tensor, ...]  #: for each group (B, 1, Q, K). Bucket 0 has no bias
    heads: tuple[int, ...]  #: the size of each group
    offsets: Tensor  #: (B, H, Q, C) the part that is not learned
    tables: Tensor  #: (layers, H, 1, C)
    apart: Tensor | None = None  #: in packed rows, (B, 1, Q, K) bool: the pairs from two documents
    search: Search | None = None  #: of the chain heads, which are the last group
    gates: Tensor | None = None  #: (layers, GATES, chain heads)

    def of_layer(self, layer: Tensor, states: Tensor) -> Tensor:
        """(B, H, Q, K), from the layer's index (1,) and its input, for the device and the dtype."""
        layer = layer.to(self.tables.device, non_blocking=True)
        gates = None if self.gates is None else self.gates.index_select(0, layer).to(states.device)
        return self._of(self.tables.index_select(0, layer).to(states.device), gates, states.dtype)[0]

    def ready(self) -> "ReadyBias":
        return ReadyBias(self._of(self.tables, self.gates, self.offsets.dtype))

    def _of(self, tables: Tensor, gates: Tensor | None, dtype: torch.dtype) -> Tensor:
        """(L, B, H, Q, K), from the weights of L layers."""
        device = tables.device
        table = self.offsets.to(device).add(tables[:, None], alpha=GAIN).to(dtype)
        groups = zip(table.split(self.heads, 2), self.buckets, self.heads, strict=True)
        parts = [each.gather(4, at.to(device).expand(len(tables), -1, size, -1, -1)) for each, at, size in groups]
        if self.search is not None and gates is not None:
            parts[-1] = self.search.added_to(parts[-1], gates.mT)
        bias = torch.cat(parts, 2)
        return bias if self.apart is None else bias.masked_fill(self.apart.to(device), -torch.inf)


class ReadyBias(NamedTuple):
    """In the place of the `Bias` of a step of decoding, which is so small that one go for all layers is faster."""

    layers: Tensor

    def of_layer(self, layer: Tensor, states: Tensor) -> Tensor:
        return self.layers.index_select(0, layer.to(self.layers.device, non_blocking=True))[0].to(states)


class LongBias(NamedTuple):
    """In the place of the `Bias` of a long row."""

    queries: int
    keys: int
    of_queries: Callable[[slice], Bias]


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
    bias, states, mask = kwargs.pop(KEYWORD), args[0] if args else kwargs["hidden_states"], kwargs["attention_mask"]
    cache = kwargs.get(CACHE, kwargs.get("layer_past"))
    if isinstance(bias, LongBias):
        kwargs["attention_mask"] = _blocked(bias, index, states, mask, _held(cache, layer, mask, *bias[:2]))
    else:
        bias = bias.of_layer(index, states)
        queries, keys = bias.shape[2:]
        kwargs["attention_mask"] = _joined(bias, mask, keys - queries, _held(cache, layer, mask, queries, keys))
    return args, kwargs


def _held(cache: Any, layer: Any, mask: Tensor | None, queries: int, keys: int) -> tuple[int, int] | None:
    """The count of keys that the layer gets and the first of them, where a cache may slide or have room to spare."""
    unsure = cache is not None and (mask is None or mask.shape[-1] != keys)
    return cache.get_mask_sizes(queries, layer.layer_idx) if unsure else None


def _joined(bias: Tensor, mask: Tensor | None, first_query: int, held: tuple[int, int] | None) -> Tensor:
    """The `bias` of some queries within the backbone's own `mask` for them."""
    if held is not None:
        width, first = held
        bias, first_query = F.pad(bias, (-first, first + width - bias.shape[3])), first_query - first
    if mask is None:  # SDPA would have made a causal one
        mask = bias.new_ones(bias.shape[2:], dtype=torch.bool).tril(first_query)
    return bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask


@eager
def _blocked(bias: LongBias, index: Tensor, states: Tensor, mask: Tensor | None, held: Any) -> BlockedMask:
    before, like = bias.keys - bias.queries, states.new_empty(0)

    def rows(block: slice) -> Tensor:
        own = bias.of_queries(slice(before + block.start, before + block.stop)).of_layer(index, like)
        return _joined(own, None if mask is None else mask[:, :, block], before + block.start, held)

    return BlockedMask.of(rows, bias.queries)
