"""The losses as a `compute_loss_func` for the stock `Trainer`, on a plain model."""

import base64
import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from numvalue.errors import NumValueError, check_version
from numvalue.losses.composite import CrossEntropy, Losses
from numvalue.losses.modules import Combined

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1


class TrainerLoss:
    """Pass it as `compute_loss_func`, and its `callback` among `callbacks`."""

    def __init__(self, module: Combined) -> None:
        if any(weight.requires_grad for weight in module.parameters()):
            raise NumValueError("Trainer would not train a loss's own parameters. Use attach, or a loop of your own.")
        self.module = module
        self.callback = _callback(self)
        self.sums: dict[str, Any] = defaultdict(float)  #: of each term, since the last log
        self.needs_callback = bool(module.state_dict())

    def __call__(self, outputs: Any, labels: Tensor | None, num_items_in_batch: Tensor | int | None = None) -> Tensor:
        if labels is None:
            raise NumValueError("The batch has no labels. Add them in the dataset or the collator.")
        logits = outputs["logits"] if isinstance(outputs, Mapping) else getattr(outputs, "logits", None)
        if logits is None:
            raise NumValueError("The model returned no logits by name. Leave return_dict on, and fused losses off.")
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.flatten()[0]  # DataParallel repeats it for each device
        training = torch.is_grad_enabled()  # all that Trainer lets a loss know of its mode
        if training and self.needs_callback:
            self.needs_callback = False
            logger.warning("Checkpoints will lack this loss's buffer. Give Trainer callbacks=[loss.callback].")
        loss = self.module.train(training)(logits, labels, num_items_in_batch=num_items_in_batch)
        for name, term in self.module.loss_terms.items() if training else ():
            self.sums[name] += term
        return loss


def compute_loss_func(
    tokenizer: Any, *, shift: bool, losses: Losses | None = None, cross_entropy: CrossEntropy | None = None
) -> TrainerLoss:
    """The loss of `combine`, for `Trainer(compute_loss_func=loss, callbacks=[loss.callback])`.

    The callback logs each term, and keeps TF-IDF's buffer in the checkpoints. `eval_loss` is plain cross-entropy.
    """
    return TrainerLoss(Combined(tokenizer, shift, losses, cross_entropy))


def _check_shift(shift: bool, model: Any) -> None:
    aligned = getattr(getattr(model, "config", None), "is_encoder_decoder", None)
    if shift and aligned:
        raise NumValueError("An encoder-decoder's labels are aligned with its logits. Make the loss with shift=False.")
    if not shift and aligned is False:
        logger.warning(
            "shift=False teaches a causal LM to copy its input, unless you have shifted the labels yourself."
        )


def _callback(loss: TrainerLoss) -> Any:
    from transformers.trainer_callback import ExportableState, TrainerCallback  # which imports peft, if it is there

    # A class for each loss, since Trainer may build a stateful callback anew from its type alone.
    class NumValueLossCallback(TrainerCallback, ExportableState):
        logged_at = 0

        def state(self) -> dict[str, Any]:
            """What `Trainer` writes into `trainer_state.json`."""
            packed = zlib.compress(safetensors.torch.save(loss.module.state_dict()))
            return {"format_version": FORMAT_VERSION, "buffers": base64.b64encode(packed).decode()}

        def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
            _check_shift(loss.module.shift, model)
            loss.module.to(args.device)
            name = type(self).__name__
            if name not in state.stateful_callbacks and loss.module.state_dict():
                logger.warning("The checkpoint has no buffer for this loss, so it starts empty.")
            stored = state.stateful_callbacks.setdefault(name, self.state())
            check_version("The format_version of the loss's buffer", stored["format_version"], FORMAT_VERSION)
            try:
                buffers = zlib.decompress(base64.b64decode(stored["buffers"]))
                loss.module.load_state_dict(safetensors.torch.load(buffers))
            except RuntimeError:
                raise NumValueError(
                    "The checkpoint was trained with another loss, buffer_size or tokenizer. Resume with the same."
                ) from None
            loss.needs_callback = False
            loss.sums.clear()
            self.logged_at = state.global_step

        def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
            loss.module.share_buffers()

        def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
            if "loss" in logs and state.global_step > self.logged_at:
                processes = 1 if args.average_tokens_across_devices else args.world_size
                count = (state.global_step - self.logged_at) * processes
                for name, total in loss.sums.items():
                    if torch.distributed.is_initialized():
                        torch.distributed.all_reduce(total)
                    state.log_history[-1][f"loss_{name}"] = logs.setdefault(f"loss_{name}", float(total) / count)
                loss.sums.clear()
                self.logged_at = state.global_step

    return NumValueLossCallback()
