"""How the two passes are run. Up to a row's first emitted number they agree, so the second need not repeat that prefix.

This saves time, and changes no result.
"""

import inspect
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from numvalue.devices import upload
from numvalue.losses.targets import Targets
from numvalue.modeling.backbone import Pass, Request, Select, no_logits
from numvalue.modeling.compat import CACHE, eager
from numvalue.modeling.feed import Feed, shortening
from numvalue.modeling.layout import Layout
from numvalue.modeling.shortening import Shortening

Inputs = dict[str, Any]  # the backbone's arguments but the text
_SHARING: WeakKeyDictionary[Any, tuple[str, bool]] = WeakKeyDictionary()  # by backbone


class SecondPass(NamedTuple):
    """How a call of `forward` made its projected pass."""

    kind: Literal["shared_prefix", "full", "none"]
    tokens: int  #: the positions that it ran, padding included
    reason: str = ""  #: why nothing was shared


def _sharing(backbone: Any) -> tuple[str, bool]:
    """What in its architecture forbids any sharing, and whether each row may go on from a column of its own."""
    if (
        getattr(backbone, "_is_stateful", False)
        or not backbone._supports_default_dynamic_cache()
        or not {type(layer) for layer in DynamicCache(config=backbone.config).layers}
        <= {DynamicLayer, DynamicSlidingWindowLayer}
    ):
        return "the backbone keeps a state that cannot be wound back", False
    if any(hasattr(module, "create_position_ids_from_input_ids") for module in backbone.modules()):
        return "the backbone counts positions otherwise after a cache", False  # RoBERTa's kind
    config = backbone.config.get_text_config()
    rope = str(getattr(config, "rope_parameters", None))
    rescales = "dynamic" in rope or "longrope" in rope  # by the greatest position that a call holds
    rescales |= bool(getattr(config, "attn_temperature_tuning", False))  # by the cache's length, in Llama 4
    return "", "position_ids" in inspect.signature(backbone.forward).parameters and not rescales


def _obstacle(backbone: Any, inputs: Inputs) -> str:
    """Why these inputs, or the backbone's present settings, need two full passes, if they do."""
    config = backbone.config
    given = {name for name, value in inputs.items() if value is not None and value is not False}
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
        aligned = bool(starts.min() == length) and len(rows) == count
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

    def cut(self, feed: Feed) -> Feed:
        """`feed` cut to the windows, with the cache cut back to what stands before them."""
        (_, mask, positions, vectors, *_), marks = feed, feed.marks
        assert vectors is not None
        if positions is not None:
            positions = self.window(positions.expand(len(self.cache.layers[0].keys), -1))
        if self.aligned:
            for layer in self.cache.layers:
                layer.keys, layer.values = layer.keys[:, :, : self.length], layer.values[:, :, : self.length]
            end = self.length + self.columns.shape[1]
            mask, marks = (None if each is None else each[:, :end] for each in (mask, marks))
        else:
            before = self.columns[:, :1] + torch.arange(-self.length, 0, device=self.columns.device)
            for layer in self.cache.layers:
                layer.keys, layer.values = (
                    self._moved(each, before.clamp(min=0)) for each in (layer.keys, layer.values)
                )
            seen = torch.cat([before, self.columns], 1)
            mask = (seen >= 0).long() if mask is None else mask[self.rows, seen.clamp(min=0)] * (seen >= 0)
            marks = None if marks is None else marks[self.rows, seen.clamp(min=0)] * (seen >= 0)[..., None]
            positions = self.columns if positions is None else positions
        placed = None if feed.placed is None or marks is None else feed.placed._replace(marks=marks)
        return Feed(self.window(feed.ids), mask, positions, self.window(vectors), feed.num_token_id, placed=placed)

    def _moved(self, cached: Tensor, columns: Tensor) -> Tensor:
        """(B, heads, T, D) to (R, heads, P, D), at `columns` (R, P)."""
        _, heads, total, _ = cached.shape
        lines = self.rows * heads + torch.arange(heads, device=columns.device)
        index = (lines[:, :, None] * total + columns[:, None]).to(cached.device)
        return cached.flatten(0, 2).index_select(0, index.flatten()).unflatten(0, index.shape)


class Passes:
    """The requests for the passes of one `forward`."""

    @eager
    def __init__(
        self,
        backbone: Any,
        layout: Layout,
        targets: Targets | None,
        loss_only: bool,
        keep: Select,
        inputs: Inputs,
    ) -> None:
        self._backbone, self._layout, self._targets, self._inputs = backbone, layout, targets, inputs
        self._prefix: SharedPrefix | None = None
        config = layout.config
        #: Whether the one pass of training feeds true lengths, and so may return nothing but its loss.
        self._withholds = (
            not config.projection and config.predicts_lengths and backbone.training and targets is not None
        )
        self.loss_only = loss_only or self._withholds
        self._keep = targets.select if targets is not None and self.loss_only else keep
        single = not config.num_token or self._withholds or not (config.projection or config.predicts_lengths)
        # Under FSDP each pass gathers weights, so every process must make as many.
        self.needs_second = not single and (layout.emits or torch.distributed.is_initialized())
        lacking = "there is no projection" if config.num_token else "there is no <num>"
        #: What the second pass is.
        self.report = SecondPass("none", 0, lacking if single else "no number is emitted")
        self._caches = inputs[CACHE] is not None or inputs["use_cache"] is not False

    @eager
    def shortening(self, takes_cache: bool) -> Shortening | None:
        """For a loss alone, what follows a row's last label is not run either."""
        targets, until = self._targets, None
        if self.loss_only and targets is not None and not (self._layout.config.given_digits or self._caches):
            until = (targets.counted * np.arange(targets.shape[1])).max(1)
        return shortening(self._layout, cached=self._caches and takes_cache, until=until)

    @eager
    def first(self, feed: Feed) -> Request:
        """Before a second pass, it builds logits only for L_emb."""
        if not self.needs_second:
            return Request(feed, self._keep, self._inputs)
        self._prefix, reason = self._plan(feed)
        self.report = SecondPass("full", (feed.short.columns if feed.short else feed.ids).numel(), reason)
        caching = {CACHE: self._prefix.cache if self._prefix else None, "use_cache": bool(self._prefix)}
        targets = self._targets if self._layout.config.projection else None
        return Request(feed, targets.select if targets is not None else no_logits, self._inputs | caching)

    @eager
    def second(self, feed: Feed, first: Pass) -> Request:
        first.output["logits"] = None  # so that the two passes' logits are never in memory together
        if (prefix := self._prefix) and not prefix.is_filled(feed.ids.shape[1]):
            prefix, self.report = None, self.report._replace(reason="the backbone did not fill the cache")
        if prefix is None:
            return Request(feed, self._keep, self._inputs)
        self.report = SecondPass("shared_prefix", prefix.columns.numel())
        routers = {"output_router_logits": False} if "aux_loss" in first.output else {}
        inputs = {**self._inputs, CACHE: prefix.cache, "use_cache": True, **routers}
        return Request(prefix.cut(feed), lambda window: self._keep(prefix.put(first.states, window)), inputs)

    @eager
    def output(self, last: Pass) -> dict[str, Any]:
        """What the last pass returned, less what nobody asked for."""
        if self._withholds:
            return {"logits": None}
        output = {"logits": last.output["logits"]} if self.report.kind == "shared_prefix" else dict(last.output)
        return output | {"logits": None} if self.loss_only else output

    def _plan(self, feed: Feed) -> tuple[SharedPrefix | None, str]:
        """The prefix to share, or the reason why there is none."""
        backbone, inputs, targets = self._backbone, self._inputs, self._targets
        if self._layout.config.second_pass == "full":
            return None, "second_pass is 'full'"
        if self._caches:
            return None, "a cache is to be returned"
        if feed.firsts is not None:
            return None, "the rows are packed"
        if feed.short is not None:
            return None, "given digits are dropped"
        obstacle, by_row = _SHARING[backbone] = _SHARING.get(backbone) or _sharing(backbone)
        if reason := obstacle or _obstacle(backbone, inputs):
            return None, reason
        host = self._layout.host
        changed = np.zeros(host.ids.shape, bool)  # where the second pass differs, and its logits are of use
        changed[host.rows, host.starts] = ~host.given
        changed = changed.cumsum(1) > 0
        if self.loss_only and targets is not None:
            changed &= targets.counted
        elif backbone.training and host.mask is not None:
            changed &= host.mask != 0
        if host.mask is not None and feed.positions is None:
            by_row &= bool((host.mask[:, 1:] <= host.mask[:, :-1]).all())  # else backbones count positions differently
        prefix = SharedPrefix.plan(changed, by_row, feed.ids.device, rounded=backbone.training)
        return prefix, "" if prefix else "the rows begin with an emitted number"
