"""The shared prefix: up to a row's first emitted number the two passes agree, so the second need not repeat it."""

import inspect
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from numvalue.modeling.compat import CACHE


class SecondPass(NamedTuple):
    """How a call of `forward` made its projected pass."""

    kind: Literal["shared_prefix", "full", "none"]
    tokens: int  #: the positions that it ran, padding included
    reason: str = ""  #: why nothing was shared


class Sharing(NamedTuple):
    """What a backbone's architecture allows."""

    obstacle: str  #: to any sharing
    by_row: bool  #: whether each row may go on from a column of its own

    @classmethod
    def of(cls, backbone: Any) -> "Sharing":
        if (
            getattr(backbone, "_is_stateful", False)
            or not backbone._supports_default_dynamic_cache()
            or not {type(layer) for layer in DynamicCache(config=backbone.config).layers}
            <= {DynamicLayer, DynamicSlidingWindowLayer}
        ):
            return cls("the backbone keeps a state that cannot be wound back", False)
        if any(hasattr(module, "create_position_ids_from_input_ids") for module in backbone.modules()):
            return cls("the backbone counts positions otherwise after a cache", False)  # RoBERTa's kind
        config = backbone.config.get_text_config()
        rope = str(getattr(config, "rope_parameters", None))
        rescales = "dynamic" in rope or "longrope" in rope  # by the greatest position that a call holds
        rescales |= bool(getattr(config, "attn_temperature_tuning", False))  # by the cache's length, in Llama 4
        return cls("", "position_ids" in inspect.signature(backbone.forward).parameters and not rescales)


def obstacle(backbone: Any, inputs: dict[str, Any]) -> str:
    """Why these inputs, or the backbone's present settings, need two full passes, if they do."""
    config = backbone.config
    given = {name for name, value in inputs.items() if value is not None and value is not False}
    # Other inputs may run along the tokens (token types), or ask for outputs that do (hidden states).
    given |= {name for name in ("output_hidden_states", "output_attentions") if getattr(config, name)}
    if others := given - {"attention_mask", "position_ids"}:
        return f"the call has {', '.join(sorted(others))}"
    for module in backbone.modules() if backbone.training else ():
        if vars(module).get("gradient_checkpointing") or type(module).__name__ == "CheckpointWrapper":
            return "gradient checkpointing keeps no cache"
    return ""


@dataclass(frozen=True)
class SharedPrefix:
    """The first pass fills `cache`. The second runs one window of W columns in each of R rows.

    What stands before a window comes from the cache, moved right until it meets the window. To the backbone that is
    a left-padded batch, so sliding windows and ALiBi keep their distances.
    """

    rows: Tensor  #: (R, 1)
    columns: Tensor  #: (R, W)
    length: int  #: the most columns before a window
    aligned: bool  #: whether the windows are the same columns of all rows
    cache: DynamicCache

    @classmethod
    def plan(cls, changed: Tensor, inputs: dict[str, Any], by_row: bool) -> "SharedPrefix | None":
        """Windows that cover `changed` (B, T) bool, or None if they would cover all."""
        count, total = changed.shape
        columns = torch.arange(total, device=changed.device)
        starts, ends = columns.where(changed, total).amin(1), (columns + 1).where(changed, 0).amax(1)
        mask = inputs["attention_mask"]
        if by_row and mask is not None and inputs["position_ids"] is None:
            by_row = bool((mask[:, 1:] <= mask[:, :-1]).all())  # else backbones differ in how they count positions
        rows = changed.any(1).nonzero() if by_row else torch.arange(count, device=changed.device)[:, None]
        if not len(rows):
            rows = rows.new_zeros(1, 1)
        if not by_row:
            starts, ends = starts.min().expand(count), torch.full_like(ends, total)
        width = max(int((ends - starts).max()), 1)
        starts = starts[rows].clamp(max=total - width)
        least, length = torch.stack(starts.aminmax()).tolist()
        if not length:
            return None
        # A cache without a config keeps sliding layers whole.
        return cls(rows, starts + columns[:width], length, least == length and len(rows) == count, DynamicCache())

    def first_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {**inputs, CACHE: self.cache, "use_cache": True}

    def is_filled(self, total: int) -> bool:
        """Whether the backbone did put all `total` columns into the cache."""
        layers = self.cache.layers
        return bool(layers) and all(layer.get_seq_length() == total for layer in layers)

    def window(self, tensor: Tensor) -> Tensor:
        """(B, T, ...) to (R, W, ...)."""
        if self.aligned:
            return tensor[:, self.length : self.length + self.columns.shape[1]]
        return tensor[self.rows.to(tensor.device), self.columns.to(tensor.device)]

    def put(self, states: Tensor, window: Tensor) -> Tensor:
        """`states` (B, T, H) with `window` (R, W, H) in its place."""
        return states.index_put((self.rows.to(states.device), self.columns.to(states.device)), window)

    def second_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """Cut the cache back to what stands before the windows."""
        mask, positions = inputs["attention_mask"], inputs["position_ids"]
        if positions is not None:
            positions = self.window(positions.expand(len(self.cache.layers[0].keys), -1))
        if self.aligned:
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
            mask = None if mask is None else mask[:, : self.length + self.columns.shape[1]]
        else:
            before = self.columns[:, :1] + torch.arange(-self.length, 0, device=self.columns.device)
            for layer in self.cache.layers:
                layer.keys, layer.values = (
                    self._moved(each, before.clamp(min=0)) for each in (layer.keys, layer.values)
                )
            seen = torch.cat([before, self.columns], 1)
            mask = (seen >= 0).long() if mask is None else mask[self.rows, seen.clamp(min=0)] * (seen >= 0)
            positions = self.columns if positions is None else positions
        return {**self.first_inputs(inputs), "attention_mask": mask, "position_ids": positions}

    def _moved(self, cached: Tensor, columns: Tensor) -> Tensor:
        """(B, heads, T, D) to (R, heads, P, D), at `columns` (R, P)."""
        _, heads, total, _ = cached.shape
        lines = self.rows * heads + torch.arange(heads, device=columns.device)
        index = (lines[:, :, None] * total + columns[:, None]).to(cached.device)
        return cached.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)
