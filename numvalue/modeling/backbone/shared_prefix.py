"""A cheaper second pass. Up to a row's first emitted number both passes agree, so it need not repeat that prefix.

This saves time, and changes no result. Whether there is a second pass at all is decided in `model.py`.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from numvalue.devices import upload
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Pass, Request, Select, asks_for_cache
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.workarounds import CACHE, eager, of_any_size

_SHARING: WeakKeyDictionary[Any, tuple[str, bool]] = WeakKeyDictionary()  # by backbone


class SecondPass(NamedTuple):
    """How a call of `forward` made its projected pass."""

    kind: Literal["shared_prefix", "full", "none"]
    tokens: int  #: the positions that it ran, padding included
    reason: str = ""  #: why nothing was shared


def _sharing(backbone: Any) -> tuple[str, bool]:
    """What in its architecture forbids any sharing, and whether each row may go on from a column of its own."""
    layers = DynamicCache(config=backbone.config).layers if backbone._supports_default_dynamic_cache() else None
    recurrent = "recurrent" in getattr(backbone.config, "block_types", ())  # transformers 5.17 has it outside the cache
    if recurrent or layers is None or not set(map(type, layers)) <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return "the backbone keeps a state that cannot be wound back", False
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in backbone.modules()):
        return "the backbone counts positions otherwise after a cache", False  # RoBERTa's kind
    config = backbone.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    rescales = "dynamic" in rope or "longrope" in rope  # by the greatest position that a call holds
    rescales |= bool(getattr(config, "attn_temperature_tuning", False))  # by the cache's length, in Llama 4
    return "", "position_ids" in inspect.signature(backbone.forward).parameters and not rescales


def _obstacle(backbone: Any, arguments: Mapping[str, Any]) -> str:
    """Why these arguments, or the backbone's present settings, need two full passes, if they do."""
    config = backbone.config
    given = {name for name, value in arguments.items() if value is not None and value is not False}
    # Other inputs may run along the tokens (token types), or ask for outputs that do (hidden states).
    given |= {name for name in ("output_hidden_states", "output_attentions") if getattr(config, name)}
    if given := given - {"output_router_logits"}:  # the first pass's are the ones that count
        return f"the call has {', '.join(sorted(given))}"
    for module in backbone.modules() if backbone.training else ():
        if vars(module).get("gradient_checkpointing") or type(module).__name__ == "CheckpointWrapper":
            return "gradient checkpointing keeps no cache"
    return ""


def _round_up(width: int, total: int) -> int:
    """To 4, 8, 12, 16, 24, 32, 48 and so on. Where that would be all columns, a power of two is left before it."""
    step = max(4, 1 << max((width - 1).bit_length() - 2, 0))
    rounded = -(-width // step) * step
    return rounded if rounded < total else total - (1 << (total - width).bit_length()) // 2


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
    def plan(cls, changed: np.ndarray, by_row: bool, device: torch.device, *, rounded: bool) -> "SharedPrefix | None":
        """Windows that cover `changed` (B, T) bool, or None if they would cover all.

        With `rounded`, batches of one shape get few shapes of window. Compilers and cuDNN keep a kernel for each.
        Windows `by_row` are then never taken as aligned, so that each second pass has the same arguments.
        """
        count, total = changed.shape
        columns = np.arange(total)
        starts, ends = np.where(changed, columns, total).min(1), np.where(changed, columns + 1, 0).max(1)
        rows = np.flatnonzero(changed.any(1)) if by_row and not rounded else np.arange(count)
        rows = (rows if len(rows) else np.arange(1))[:, None]
        if not by_row:
            starts, ends = np.full(count, starts.min()), np.full(count, total)
        width = max(int((ends - starts).max()), 1)
        width = _round_up(width, total) if rounded else width
        starts = starts[rows].clip(max=total - width)
        if not (length := total - width if rounded else int(starts.max())):
            return None
        aligned = bool(starts.min() == length) and len(rows) == count and not (rounded and by_row)
        # A cache without a config keeps sliding layers whole.
        return cls(upload(rows, device), upload(starts + columns[:width], device), length, aligned, DynamicCache())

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

    def cut(self, inputs: BackboneInputs) -> BackboneInputs:
        """`inputs` cut to the windows, with the cache cut back to what stands before them."""
        ids, mask, positions, vectors, _, history, *_ = inputs
        assert vectors is not None
        if positions is not None:
            positions = self.window(positions.expand(len(self.cache.layers[0].keys), -1))
        if self.aligned:
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
            end = self.length + self.columns.shape[1]
            mask = None if mask is None else mask[:, :end]
            history = {name: each[:, :end] for name, each in history.items()}
        else:
            before = self.columns[:, :1] + torch.arange(-self.length, 0, device=self.columns.device)
            for layer in self.cache.layers:
                layer.keys, layer.values = self._moved(layer.keys, before), self._moved(layer.values, before)
            seen = torch.cat([before, self.columns], 1)
            at, real = (self.rows, seen.clamp(min=0)), seen >= 0
            mask = real.long() if mask is None else mask[at] * real
            history = {name: each.to(real.device)[at] * real[..., None] for name, each in history.items()}
            positions = self.columns if positions is None else positions
        for layer in self.cache.layers:
            layer.keys, layer.values = of_any_size(layer.keys, 0, 2), of_any_size(layer.values, 0, 2)
        ids, vectors = self.window(ids), self.window(vectors)
        return inputs._replace(ids=ids, mask=mask, positions=positions, vectors=vectors, history=history)

    def _moved(self, cached: Tensor, columns: Tensor) -> Tensor:
        """(B, heads, T, D) to (R, heads, P, D), at `columns` (R, P). A negative one gets the first."""
        _, heads, total, _ = cached.shape
        lines = self.rows * heads + torch.arange(heads, device=columns.device)
        index = (lines[:, :, None] * total + columns.clamp(min=0)[:, None]).to(cached.device)
        return cached.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)


class SecondPassPlan:
    """The requests for two passes. `wanted` is what the caller asks of the last, with the inputs of the first."""

    @eager
    def __init__(self, backbone: Any, layout: Layout, wanted: Request, needed: np.ndarray | None) -> None:
        """`needed` (B, T) bool narrows the positions whose logits are of use."""
        self._wanted = wanted
        self._prefix, reason = _shared_prefix(backbone, layout, wanted, needed)
        dropped = wanted.inputs.dropped
        #: What the second pass is.
        self.report = SecondPass("full", (dropped.columns if dropped else layout.ids).numel(), reason)

    @eager
    def first_request(self, select: Select) -> Request:
        caching = {CACHE: self._prefix.cache if self._prefix else None, "use_cache": bool(self._prefix)}
        return Request(self._wanted.inputs, select, {**self._wanted.arguments, **caching}, any_size=bool(self._prefix))

    @eager
    def second_request(self, inputs: BackboneInputs, first: Pass) -> Request:
        first.output["logits"] = None  # so that the two passes' logits are never in memory together
        select, arguments = self._wanted.select, self._wanted.arguments
        if (prefix := self._prefix) and not prefix.is_filled(inputs.ids.shape[1]):
            prefix, self.report = None, self.report._replace(reason="the backbone did not fill the cache")
        if prefix is None:
            return Request(inputs, select, arguments)
        self.report = SecondPass("shared_prefix", prefix.columns.numel())
        routers = {"output_router_logits": False} if "aux_loss" in first.output else {}
        arguments = {**arguments, CACHE: prefix.cache, "use_cache": True, **routers}
        return Request(
            prefix.cut(inputs), lambda window: select(prefix.put(first.states, window)), arguments, any_size=True
        )


def _shared_prefix(backbone: Any, layout: Layout, wanted: Request, needed: Any) -> tuple[SharedPrefix | None, str]:
    """The prefix to share, or the reason why there is none."""
    inputs, host = wanted.inputs, layout.host
    if layout.config.second_pass == "full":
        return None, "second_pass is 'full'"
    if asks_for_cache(wanted.arguments):
        return None, "a cache is to be returned"
    if inputs.document_starts is not None:
        return None, "the rows are packed"
    if inputs.dropped is not None:
        return None, "given digits are dropped"
    obstacle, by_row = _SHARING[backbone] = _SHARING.get(backbone) or _sharing(backbone)
    if reason := obstacle or _obstacle(backbone, wanted.arguments):
        return None, reason
    changed = np.zeros(host.ids.shape, bool)  # where the second pass differs, and its logits are of use
    changed[host.rows, host.starts] = ~host.given
    changed = changed.cumsum(1) > 0
    if needed is not None:
        changed &= needed
    elif backbone.training and host.mask is not None:
        changed &= host.mask != 0
    if host.mask is not None and inputs.positions is None:
        by_row &= bool((host.mask[:, 1:] <= host.mask[:, :-1]).all())  # else backbones count positions differently
    prefix = SharedPrefix.plan(changed, by_row, inputs.ids.device, rounded=backbone.training)
    return prefix, "" if prefix else "the rows begin with an emitted number"
