"""Refuse the ways of training that would pass our parts by: TRL's own trainers, fused losses and packed rows."""

import inspect
from typing import Any

from numvalue.errors import NumValueError

_FUSED = ("fused_lm_head", "skip_logits")
_PACKED = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx")


class TrainerCheck:
    """The value True for `accepts_loss_kwargs`, which first looks at who asks.

    Every `Trainer` reads that attribute while it is built, and offers a model no other hook. TRL's trainers go on to
    replace `forward` and to load reference models, so a later error would be obscure, and leave the model changed.
    """

    def __get__(self, model: object, owner: type | None = None) -> bool:
        frame = inspect.currentframe() if model is not None else None
        while frame := frame and frame.f_back:
            if frame.f_code.co_name == "__init__":
                _check_trainer(type(frame.f_locals.get("self")))
        return True


def _check_trainer(kind: type) -> None:
    names = [each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")]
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


def check_route(inputs: dict[str, Any]) -> None:
    """`inputs` are the keywords that `forward` would pass on to the backbone."""
    if fused := [name for name in _FUSED if inputs.get(name)]:
        raise NumValueError(
            f"{fused[0]} asks for a fused loss, which would skip the passes that train the encoder and the "
            "projection. Turn it off (use_liger_kernel=False). To save the logits' memory, pass loss_only=True."
        )
    mask, positions = inputs["attention_mask"], inputs["position_ids"]
    packed = any(inputs.get(name) is not None for name in _PACKED)
    if not packed and mask is not None and positions is not None and positions.shape == mask.shape:
        packed = bool(((positions.diff() < 0) & (mask[:, 1:] != 0) & (mask[:, :-1] != 0)).any())
    if packed:
        raise NumValueError(
            "These rows are packed, so a number would be projected from the text before its own. "
            "Pad the rows instead: turn off packing and padding_free."
        )
