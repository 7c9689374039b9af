"""What the mixture head predicts after each prompt."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

from numvalue.errors import NumValueError
from numvalue.inference.rows import Row, evaluating
from numvalue.modeling.backbone.dropped_digits import DroppedDigits
from numvalue.modeling.backbone.run import Request, run_backbone
from numvalue.modeling.build_inputs import build_inputs
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.parts.mixture import MixtureHead, Mixtures

_BATCH_TOKENS = 4096


@torch.no_grad()
def next_mixtures(model: Any, name: str, rows: Sequence[Row]) -> Mixtures:
    """The prompts' numbers are given, so one pass is enough."""
    head = getattr(model, f"num_{name}") if name in getattr(model.config, "heads", ()) else None
    if head is None or not isinstance(head.network, MixtureHead):
        raise NumValueError(
            f"This model has no mixture head named {name!r}. Train one with attach(..., heads={{'mixture': 1}}) "
            "and pass head='mixture', or leave out head."
        )
    found = torch.empty(len(rows), 3, head.network.linear.out_features // 3)
    with evaluating(model):
        for batch in _batches(rows):
            lengths = np.array([len(rows[at].prompt) for at in batch])
            real = np.arange(lengths.max()) < lengths[:, None]
            padded = np.zeros(real.shape, np.int64)
            padded[real] = [token for at in batch for token in rows[at].prompt]
            ids, mask = (torch.from_numpy(each).long().to(model.device) for each in (padded, real))
            layout = Layout.read(model, ids, mask, given_mask=mask)
            encoded = model.num_encoder(layout.values, layout.rows)
            inputs = build_inputs(model, layout, encoded, dropped=DroppedDigits.given(layout, cached=False))
            states = run_backbone(model.backbone, Request(inputs)).states
            found[batch] = head(states[np.arange(len(batch)), lengths - 1]).cpu()
    if not found.isfinite().all():
        raise NumValueError("The head's prediction is not finite. Check the model's weights, or load it in float32.")
    return Mixtures.of(found, head.network)


def _batches(rows: Sequence[Row]) -> Iterator[list[int]]:
    """Indices of rows of like size, the longest first."""
    order, start = sorted(range(len(rows)), key=lambda at: -rows[at].prompt_size), 0
    while start < len(order):
        count = max(_BATCH_TOKENS // rows[order[start]].prompt_size, 1)
        yield order[start : start + count]
        start += count
