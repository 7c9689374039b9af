"""A run's loss. No kind of model builds logits at a position that predicts no label."""

import logging
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedTokenizerBase, TrainerCallback

from numvalue.losses.modules import Combined
from numvalue.losses.targets import Targets
from numvalue.losses.trainer import TrainerLoss
from numvalue.modeling.backbone import Request, router_loss, run_backbone
from numvalue.modeling.configuration import NumValueConfig
from numvalue.training.recipe import Method

logger = logging.getLogger(__name__)


class Objective:
    """Maps a batch to its `loss` and its `loss_terms`, as parts of a mean over `total` labels."""

    callbacks: tuple[TrainerCallback, ...] = ()

    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        """`wrapped` is `model` inside DDP or `torch.compile`, or `model` itself."""
        raise NotImplementedError


def build_objective(model: Any, tokenizer: PreTrainedTokenizerBase, method: Method, smoothing: float) -> Objective:
    if isinstance(model.config, NumValueConfig):
        return _Own()
    if method.has_own_weights:
        return _Rival()
    return _Plain(Combined(tokenizer, True, method.losses, method.cross_entropy), smoothing)


class _Own(Objective):
    """A numvalue model's."""

    def __init__(self) -> None:
        self._told: set[str] = set()

    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        if model.training:
            model.objective.share_buffers()  # as DDP does, and FSDP does not
        output: Mapping[str, Any] = wrapped(**batch, loss_only=True, num_items_in_batch=total)
        kind, _, reason = model.last_second_pass
        if model.training and kind != "none" and kind not in self._told:
            self._told.add(kind)
            logger.info("The second pass %s.", f"runs in full: {reason}" if reason else "shares the first one's prefix")
        return output


class _Rival(Objective):
    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        output: Mapping[str, Any] = wrapped(**batch, num_items_in_batch=total)
        return output


class _Plain(Objective):
    def __init__(self, module: Combined, smoothing: float) -> None:
        self.module, self._smoothing = module, smoothing
        saver = TrainerLoss(module).callback  # refuses a loss with weights of its own
        self.callbacks = (saver,) if module.state_dict() else ()

    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        targets = Targets(batch["labels"], shift=True, total=total)
        inputs = {"attention_mask": batch["attention_mask"], "use_cache": False}
        output = run_backbone(model, Request(batch["input_ids"], -1, None, targets.select, inputs), wrapped).output
        logits, terms = output["logits"], {}
        if self._smoothing and model.training:
            total = F.cross_entropy(logits[0].float(), targets.ids, label_smoothing=self._smoothing, reduction="sum")
            loss = targets.share(total)
        else:
            loss = self.module.to(logits.device).train(model.training).of(logits, targets, selected=True)
            terms = dict(self.module.loss_terms) if self.module.terms else {}
        if model.training and (router := router_loss(model, output, targets)) is not None:
            loss, terms["router"] = loss + router, router
        return {"loss": loss, "loss_terms": terms}
