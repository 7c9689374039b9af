"""Padding and label masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from numvalue.eval.rows import Row
from numvalue.losses.targets import IGNORE


@dataclass(frozen=True)
class Collator:
    """Pads on the right, and labels the completion alone, with its `<num>`: the model must learn to write it.

    `Row([5, 6], [7, 1])`, padded to five tokens, has ids `[5, 6, 7, 1, pad]` and labels `[-100, -100, 7, 1, -100]`.
    """

    pad_id: int

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        ids = [row.prompt + row.completion for row in rows]
        width = max(map(len, ids))
        input_ids = torch.tensor([each + [self.pad_id] * (width - len(each)) for each in ids])
        columns = torch.arange(width)
        real = columns < torch.tensor([len(each) for each in ids])[:, None]
        answer = real & (columns >= torch.tensor([len(row.prompt) for row in rows])[:, None])
        return {
            "input_ids": input_ids,
            "attention_mask": real.long(),
            "labels": input_ids.where(answer, IGNORE),
        }
