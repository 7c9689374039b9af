"""Refuse inputs that the model would misread."""

from typing import Any

from torch import Tensor

from numvalue.errors import NumValueError


def check_shape(name: str, tensor: Tensor | None, input_ids: Tensor) -> None:
    if tensor is not None and tensor.shape != input_ids.shape:
        raise NumValueError(
            f"{name} has shape {tuple(tensor.shape)}. Give it that of input_ids, {tuple(input_ids.shape)}."
        )


def check_inputs(
    input_ids: Tensor,
    labels: Tensor | None,
    given_mask: Tensor | None,
    logits_to_keep: int | Tensor,
    inputs: dict[str, Any],
) -> None:
    mask, positions = inputs["attention_mask"], inputs["position_ids"]
    if input_ids.ndim != 2 or (mask is not None and getattr(mask, "ndim", None) != 2):
        raise NumValueError("input_ids and attention_mask must both have two dimensions: batch and tokens.")
    check_shape("labels", labels, input_ids)
    check_shape("given_mask", given_mask, input_ids)
    if inputs.get("shift_labels") is not None:
        raise NumValueError("shift_labels cannot tell which numbers are given. Pass unshifted labels instead.")
    if isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim != 1:
        raise NumValueError("logits_to_keep must be a count, or one list of positions for all rows.")
    if labels is not None and (isinstance(logits_to_keep, Tensor) or logits_to_keep):
        raise NumValueError("The loss needs logits at every position. Pass labels or logits_to_keep, not both.")
    if mask is None and positions is not None and (positions.diff() < 0).any():
        raise NumValueError(
            "position_ids start again within a row. In packed rows a number would be projected from the "
            "text before its own: pad the rows instead."
        )
