"""Refuse inputs that the model would misread, and ways of training that would pass our parts by."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from numvalue.errors import NumValueError
from numvalue.modeling.workarounds import eager, patch_peft

_FUSED = ("fused_lm_head", "skip_logits")
_LABELS_WITHHELD = (
    "The model was trained without labels, so L_emb and L_rec would be lost and the prompt's numbers would not "
    "be given. Pass labels= and use the returned loss. Trainer withholds the labels when it has a "
    "compute_loss_func or a label_smoothing_factor: remove those. For digit losses, use attach(..., losses=...)."
)
_NEW_ADAPTER = (
    "Start again with peft.get_peft_model(model, numvalue.lora_config(model)), which takes LoraConfig's options. "
    "To train a saved adapter further, open it with numvalue.load."
)


def check_shape(name: str, tensor: Tensor | None, input_ids: Tensor) -> None:
    if tensor is not None and tensor.shape != input_ids.shape:
        raise NumValueError(
            f"{name} has shape {tuple(tensor.shape)}. Give it that of input_ids, {tuple(input_ids.shape)}."
        )


@eager
def check_text(ids: Tensor, mask: Tensor | None, inputs: dict[str, Any], **aligned: Tensor | None) -> None:
    """`inputs` are the keywords that would go on to the backbone. Each of `aligned` runs along the tokens."""
    if ids.ndim != 2 or (mask is not None and getattr(mask, "ndim", None) != 2):
        raise NumValueError("input_ids and attention_mask must both have two dimensions: batch and tokens.")
    for name, tensor in aligned.items():
        check_shape(name, tensor, ids)
    if inputs.get("shift_labels") is not None:
        raise NumValueError("shift_labels cannot tell which numbers are given. Pass unshifted labels instead.")
    if fused := [name for name in _FUSED if inputs.get(name)]:
        raise NumValueError(
            f"{fused[0]} asks for a fused loss, which would skip the passes that train the encoder and the "
            "projection. Turn it off (use_liger_kernel=False). To save the logits' memory, pass loss_only=True."
        )


@eager
def check_loss(labels: Tensor | None, logits_to_keep: int | Tensor, total: Any, shaped: bool) -> None:
    """`total` is `num_items_in_batch`, and `shaped` whether `loss_only` or `digit_weights` was passed."""
    if isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim != 1:
        raise NumValueError("logits_to_keep must be a count, or one list of positions for all rows.")
    if labels is not None and (isinstance(logits_to_keep, Tensor) or logits_to_keep):
        raise NumValueError("The loss needs logits at every position. Pass labels or logits_to_keep, not both.")
    if labels is None and total is not None:
        raise NumValueError(_LABELS_WITHHELD)
    if labels is None and shaped:
        raise NumValueError("loss_only and digit_weights are for the loss. Pass labels too.")


def refuse_backward(gradient: Tensor) -> None:
    """A hook for logits that were computed in training mode without labels."""
    raise NumValueError(f"{_LABELS_WITHHELD} For gradients of the logits alone, call model.eval() first.")


def warn_backward(gradient: Tensor) -> None:
    """A hook for a loss that was computed in eval mode."""
    warnings.warn(
        "In eval mode the loss is L_proj alone, so this step loses L_emb and L_rec. Call model.train() first.",
        stacklevel=1,
    )


@eager
def warn_of_bare_call(values: list[Any]) -> None:
    if any(values):
        warnings.warn(
            "Without given_mask or labels no number gets its value, so these logits differ from those of generate(). "
            "For a prompt, pass given_mask=torch.ones_like(input_ids, dtype=torch.bool). To score a whole text as the "
            "model's own, pass a given_mask of zeros.",
            stacklevel=1,
        )


def warn_untrained_encoder() -> None:
    warnings.warn(
        "No number of this batch is given, as when every token is labelled. With projection=False only given numbers "
        "train f(x), so it may stay untrained. Train on prompts that are labelled -100, or set projection=True.",
        stacklevel=1,
    )


@eager
def prepare_adapter(model: Any, labels: Tensor | None) -> None:
    """Under peft, apply our patch, and refuse to train an adapter that leaves out our parts."""
    if "peft_config" not in vars(model) and "peft_config" not in vars(model.backbone):
        return
    patch_peft(model)
    if labels is None or not model.training or not torch.is_grad_enabled():
        return
    parts = {f"the {name.removeprefix('num_')}": part for name, part in model.parts().items()}
    parts |= {"the <num> output row": model.get_output_embeddings()} if model.config.num_token else {}
    frozen = [name for name, part in parts.items() if {each.requires_grad for each in part.parameters()} == {False}]
    configs = vars(model).get("peft_config", {"": None}).values()
    if model.name_or_path and frozen:  # a numvalue checkpoint, whose parts may be trained already
        warnings.warn(f"This adapter does not train {', '.join(frozen)}. If it should: {_NEW_ADAPTER}", stacklevel=1)
    elif frozen:
        raise NumValueError(f"This adapter leaves {', '.join(frozen)} frozen and untrained. {_NEW_ADAPTER}")
    elif not model.name_or_path and not all(getattr(config, "numvalue", None) for config in configs):
        raise NumValueError(f"This adapter would be saved without what it takes to load it again. {_NEW_ADAPTER}")


class TrainerCheck:
    """The value True for `accepts_loss_kwargs`, which first looks at who asks.

    Every `Trainer` reads that attribute while it is built, and offers a model no other hook. TRL's trainers go on to
    replace `forward` and to load reference models, so a later error would be obscure, and leave the model changed.
    """

    def __init__(self, problem: str = "") -> None:
        self._problem = problem  # why no trainer of TRL works, for a model that has none of its own

    def __get__(self, model: object, owner: type | None = None) -> bool:
        frame = inspect.currentframe() if model is not None else None
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "__init__":
                _check_trainer(type(frame.f_locals.get("self")), self._problem)
        return True


def _check_trainer(kind: type, problem: str) -> None:
    names = [each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")]
    if names and problem:
        raise NumValueError(f"TRL's {names[0]} cannot train this model. {problem}")
    if not names or getattr(kind, "_trains_numvalue", False):
        return
    if names[0] == "SFTTrainer":
        raise NumValueError(
            "TRL's SFTTrainer computes a loss of its own, which would leave the encoder and the projection untrained. "
            "Use numvalue.integrations.trl.NumValueSFTTrainer, which takes the same arguments."
        )
    raise NumValueError(
        f"TRL's {names[0]} cannot train a numvalue model: it would not give the prompts' numbers their values, and "
        "would lose L_emb and L_rec. Fine-tune with numvalue.integrations.trl.NumValueSFTTrainer, "
        f"or run {names[0]} on the plain backbone before attach."
    )
