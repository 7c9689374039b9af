"""The labelled positions of a batch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import to_host, upload
from numvalue.errors import NumValueError

IGNORE = -100


def checked_labels(labels: Tensor) -> Tensor:
    if not isinstance(labels, Tensor) or labels.ndim != 2 or labels.is_floating_point():
        raise NumValueError("labels must be a tensor of token ids with two dimensions: batch and tokens.")
    return labels


class Targets:
    """The M labels of (B, T) that count, in reading order. `rows` and `columns` say which logits predict them.

    `total` is the number of labelled tokens in the whole optimizer step. A sum that is divided by it adds up
    over micro-batches to the mean of one large batch.
    """

    def __init__(
        self,
        labels: Tensor,
        *,
        shift: bool,
        weights: Tensor | None = None,
        total: Tensor | int | None = None,
        on_host: np.ndarray | None = None,
    ) -> None:
        """`on_host` is a copy of the labels, which saves the one read from their device."""
        self.shape, self.shift = checked_labels(labels).shape, shift
        aligned = to_host([labels])[0] if on_host is None else on_host
        if shift:
            aligned = np.pad(aligned, ((0, 0), (0, 1)), constant_values=IGNORE)[:, 1:]
        self.counted: np.ndarray = aligned != IGNORE  #: (B, T) whether the logits there predict a label
        self.host_ids: np.ndarray = aligned[self.counted]
        self.rows, self.columns, self.ids = upload(np.stack([*self.counted.nonzero(), self.host_ids]), labels.device)
        self.weights = None if weights is None else self._checked(torch.as_tensor(weights, device=labels.device))
        if isinstance(total, int) and total < len(self):
            raise NumValueError(
                f"num_items_in_batch is {total}, but this batch alone has {len(self)} labels. Count them all."
            )
        total = len(self) if total is None else total
        total = total.to(labels.device) if isinstance(total, Tensor) else upload(total, labels.device)
        self.total = total.where(total > 0, 1).reshape(())
        self.memo: dict[Any, Tensor] = {}  #: for what a term must compute only once, though two passes are scored

    def __len__(self) -> int:
        return len(self.ids)

    def narrow(self, kept: np.ndarray) -> None:
        """Take each label outside `kept` (B, T) out of the digit losses."""
        rows, columns = self.counted.nonzero()
        weights = upload(kept[rows, columns + self.shift], self.ids.device)
        self.weights = weights if self.weights is None else self.weights * weights

    def select(self, tensor: Tensor) -> Tensor:
        """(B, T, X) to (1, M, X): the positions that predict a label."""
        return tensor[self.rows.to(tensor.device), self.columns.to(tensor.device)][None]

    def share(self, total: Tensor) -> Tensor:
        """A sum over this micro-batch, as its part of the step's mean."""
        return total.to(self.total.device) / self.total

    def _checked(self, weights: Tensor) -> Tensor:
        if weights.shape != self.shape:
            raise NumValueError(
                f"The weights have shape {tuple(weights.shape)}. Give one for each label: {tuple(self.shape)}."
            )
        weights = weights[self.rows, self.columns + self.shift]
        if not ((weights >= 0) & weights.isfinite()).all():
            raise NumValueError("A weight is negative or not finite. Give 0 to exclude a label, and else more than 0.")
        return weights
