"""A long row's attention mask, which exists only one block of queries at a time.

The backbone's attention gets it as a tensor. When that reaches SDPA, each block of queries attends under its own slice,
which the backward pass computes again. So memory grows in step with the row. Any other use gets the whole mask: eager
attention holds a score for each pair anyway.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from numvalue.modeling.workarounds import eager

MOST_AT_ONCE, BLOCK = 256, 64  #: queries: that get their whole mask, and of a block of more
#: The methods that ask about a tensor, and not for its values. `torch.compile` needs true answers to these.
_ABOUT = ("__get__", "size", "dim", "numel", "stride", "storage_offset", "untyped_storage", "data_ptr")
_VALUES = tuple(getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real"))


class BlockedMask(Tensor):
    """(B, H, Q, K). It holds no values: `rows` computes those of a slice of the queries."""

    rows: Callable[[slice], Tensor]

    @classmethod
    def of(cls, rows: Callable[[slice], Tensor], queries: int) -> "BlockedMask":
        with torch.no_grad():
            mask: Any = rows(slice(0, 1)).expand(-1, -1, queries, -1).as_subclass(cls)
        mask.rows = rows
        return mask

    def blocks(self) -> Iterator[slice]:
        return (slice(start, min(start + BLOCK, self.shape[2])) for start in range(0, self.shape[2], BLOCK))

    def whole(self) -> Tensor:
        return torch.cat([_recomputed(self.rows, block) for block in self.blocks()], 2)

    @classmethod
    @eager
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.scaled_dot_product_attention:
            return _attend(*args, **kwargs)
        if (function.__name__ in _ABOUT or function.__name__.startswith(("is_", "_is_"))) and function not in _VALUES:
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = map_aggregate((args, kwargs), lambda each: each.whole() if isinstance(each, cls) else each)
        return function(*args, **kwargs)


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: BlockedMask, *args: Any, **kwargs: Any) -> Tensor:
    def attend(own: Tensor, key: Tensor, value: Tensor, block: slice) -> Tensor:
        return F.scaled_dot_product_attention(own, key, value, attn_mask.rows(block), *args, **kwargs)

    blocks = zip(query.split(BLOCK, 2), attn_mask.blocks(), strict=True)
    return torch.cat([_recomputed(attend, own, key, value, block) for own, block in blocks], 2)


def _recomputed(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    if not torch.is_grad_enabled():
        return function(*arguments)
    return checkpoint(function, *arguments, use_reentrant=False)
