"""Padding and label masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from numvalue.eval.rows import Row
from numvalue.losses.targets import IGNORE


@dataclass(frozen=True)
class Collator:
    """Pads on the right, and labels what the model must learn to write: the completion with its `<num>`, and `spoken`.

    `Row([5, 6], [7, 1])`, padded to five tokens, has ids `[5, 6, 7, 1, pad]` and labels `[-100, -100, 7, 1, -100]`.
    No rows give one row of padding without labels, which adds nothing to the loss.
    """

    pad_id: int

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        rows = rows or [Row([self.pad_id] * 2, [])]
        ends = np.array([len(row.prompt) + len(row.completion) for row in rows])
        columns = np.arange(ends.max())
        real = columns < ends[:, None]
        answer = real & (columns >= np.array([len(row.prompt) for row in rows])[:, None])
        for labelled, row in zip(answer, rows, strict=True):
            if row.spoken:
                labelled[list(row.spoken)] = True
        ids = np.full(real.shape, self.pad_id, dtype=np.int64)
        ids[real] = [token for row in rows for token in row.prompt + row.completion]
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(real.astype(np.int64)),
            "labels": torch.from_numpy(np.where(answer, ids, IGNORE)),
        }
