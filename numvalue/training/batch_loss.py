"""The loss of one batch, for each kind of model."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from numvalue.losses.modules import Combined
from numvalue.losses.targets import IGNORE, Targets
from numvalue.losses.trainer import TrainerLoss
from numvalue.modeling.backbone import packing
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, router_loss, run_backbone
from numvalue.training.recipe import Method

logger = logging.getLogger(__name__)

#: `(model, wrapped, batch, total)` to the batch's `loss` and `loss_terms`, as parts of a mean over `total` labels.
#: `wrapped` is `model` inside DDP or `torch.compile`, or `model` itself.
BatchLoss = Callable[[Any, Any, dict[str, Tensor], Tensor | None], Mapping[str, Any]]


def build_batch_loss(tokenizer: Any, method: Method, smoothing: float) -> BatchLoss:
    """No kind of model builds logits at a position that predicts no label."""
    if method.attaches:
        return partial(_own_loss, set())
    if method.has_own_weights:
        return lambda model, wrapped, batch, total: wrapped(**batch, num_items_in_batch=total)
    return _PlainLoss(Combined(tokenizer, True, method.losses, method.cross_entropy), smoothing)


def _own_loss(told: set[str], model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Any:
    if model.training:
        model.objective.share_buffers()  # as DDP does, and FSDP does not
    readable = None if model.config.num_token else batch["labels"] == IGNORE  # no <num> parts prompt and answer
    output = wrapped(**batch, readable=readable, loss_only=True, num_items_in_batch=total)
    kind, _, reason = model.last_second_pass
    if model.training and kind != "none" and kind not in told:
        told.add(kind)
        logger.info("The second pass %s.", f"runs in full: {reason}" if reason else "shares the first one's prefix")
    return output


class _PlainLoss:
    def __init__(self, module: Combined, smoothing: float) -> None:
        self.module, self._smoothing = module, smoothing
        saver = TrainerLoss(module).callback  # refuses a loss with weights of its own
        self.callbacks = (saver,) if module.state_dict() else ()

    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        targets = Targets(batch["labels"], shift=True, total=total)
        inputs = BackboneInputs(batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids"))
        request = Request(inputs, targets.select)
        if packed := packing.read(model, *inputs[:3], dict(request.arguments)):
            request = request._replace(arguments=packed.arguments)
        output = run_backbone(model, request, wrapped).output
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
