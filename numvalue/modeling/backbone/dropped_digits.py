"""`given_digits=False`: the backbone runs on shorter rows than the caller's, and its states are put back in place."""

import inspect
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import upload
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.workarounds import eager


class DroppedDigits(NamedTuple):
    """From the caller's t new columns to the s that are run. A cache may hold earlier ones of each."""

    columns: Tensor  #: (B, s) the caller's column for each one that is run
    back: Tensor  #: (B, t) the column that is run for each of the caller's. A dropped digit has that of its `<num>`
    mask: Tensor  #: (B, earlier + s) the backbone's attention mask
    dropped: Tensor  #: (B, earlier + t) bool
    shifted: bool  #: whether padding may stand before a real token, so that columns do not tell positions

    @classmethod
    def of(
        cls, dropped: np.ndarray, mask: np.ndarray | None, before: Any, device: torch.device, *, cached: bool
    ) -> Self:
        """`before` is the `DecodingState` of the earlier tokens, if any. A cache needs the padding on the left."""
        kept = ~dropped if mask is None else ~dropped & (mask != 0)
        counts = kept.sum(1, keepdims=True)
        width = max(int(counts.max()), 1)
        padding = width - counts if cached else np.zeros_like(counts)
        place = np.arange(width) - padding
        arrays = (
            np.take_along_axis((~kept).argsort(axis=1, kind="stable"), place.clip(min=0), 1),
            (kept.cumsum(1) - 1 + padding).clip(min=0),
            ((place >= 0) & (place < counts)).astype(np.int64),
            dropped,
        )
        columns, back, real, gone = (upload(each, device) for each in arrays)
        if before is None:
            return cls(columns, back, real, gone, cached and bool(counts.min() < width))
        history = torch.cat([before.mask, real], 1), torch.cat([before.dropped, gone], 1)
        return cls(columns, back, *history, not history[0].all())

    @classmethod
    @eager
    def given(cls, layout: Layout, before: Any = None, *, cached: bool, until: np.ndarray | None = None) -> Self | None:
        """The given numbers' digits, if the model drops them. With `until` (B,), each row ends after that column."""
        if layout.config.given_digits:
            return None
        dropped = layout.given_digits
        if until is not None:
            dropped = dropped | (np.arange(dropped.shape[1]) > until[:, None])
        return cls.of(dropped, layout.host.mask, before, layout.ids.device, cached=cached)

    def cut(self, tensor: Tensor) -> Tensor:
        """(B, t, ...) to (B, s, ...)."""
        return _take(tensor, self.columns)

    def restore(self, tensor: Tensor) -> Tensor:
        """(B, s, ...) to (B, t, ...)."""
        return _take(tensor, self.back)

    def mask_for(self, backbone: Any) -> Tensor:
        """A backbone without attention, such as Mamba, takes a mask of the new columns alone."""
        attends = hasattr(backbone.config.get_text_config(), "num_attention_heads")
        return self.mask if attends else self.mask[:, -self.columns.shape[1] :]

    def positions(self, asked: Tensor | None, backbone: Any) -> Tensor | None:
        """(B, s): the caller's, less the digits dropped so far. None leaves the counting to the backbone."""
        count = self.back.shape[1]
        if asked is not None:
            return self.cut(asked[:, -count:] - self.dropped.cumsum(1)[:, -count:]).clamp(min=0)
        if self.shifted and "position_ids" in inspect.signature(backbone.forward).parameters:
            return (self.mask.cumsum(1) - 1).clamp(min=0)[:, -self.columns.shape[1] :]
        return None


def _take(tensor: Tensor, columns: Tensor) -> Tensor:
    lines = columns + tensor.shape[1] * torch.arange(len(columns), device=columns.device)[:, None]
    return tensor.flatten(0, 1).index_select(0, lines.flatten().to(tensor.device)).unflatten(0, columns.shape)
