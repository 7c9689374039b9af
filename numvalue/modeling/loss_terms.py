"""The terms of the loss, by name. Each is a sum that is divided by the count of labels."""

from typing import Any

import numpy as np
from torch import Tensor

from numvalue.losses.targets import IGNORE, Targets
from numvalue.modeling import guards
from numvalue.modeling.backbone.run import Pass, router_loss
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.parts.embedding import Encoded
from numvalue.modeling.workarounds import eager

Terms = dict[str, Tensor]


@eager
def targets_of(model: Any, labels: Tensor, layout: Layout, weights: Tensor | None, total: Any) -> Targets:
    """Digits that follow no `<num>`, as in a name or a label, are no number, and get no digit loss."""
    on_host, starts = layout.host.labels, layout.host.document_starts
    if on_host is not None and starts is not None:
        on_host = np.where(starts, IGNORE, on_host)
    targets = Targets(labels, shift=True, weights=weights, total=total, on_host=on_host)
    if model.config.num_token and model.objective.choices:
        targets.narrow(layout.host.in_numbers)
    return targets


@eager
def of_first_pass(model: Any, first: Pass, targets: Targets, *, emb: bool) -> Terms:
    """L_emb, if asked for, and a mixture of experts' own loss."""
    terms = {}
    if emb:
        objective = model.bound_objective()
        batch = objective.read(first.output["logits"], targets, cross_entropy=True, selected=True)  # at the labels
        terms["emb"] = objective.cross_entropy(batch)
    if (router := router_loss(model.backbone, first.output, targets)) is not None:
        terms["router"] = router
    return terms


@eager
def of_heads(model: Any, predicted: dict[str, Any], layout: Layout, encoded: Encoded, targets: Targets) -> Terms:
    """L_rec and the length's loss from the projection, and each other head's own."""
    sums = model.num_projection.losses(predicted["projection"], layout, encoded) if predicted else {}
    sums |= {name: getattr(model, f"num_{name}").loss(predicted[name], layout) for name in sorted(model.config.heads)}
    return {name: targets.share(total) for name, total in sums.items()}


@eager
def of_last_pass(model: Any, last: Pass, targets: Targets, earlier: Terms, *, selected: bool) -> Terms:
    """L_proj and the digit losses, with the `earlier` terms. In one pass, L_emb is L_proj."""
    objective = model.bound_objective()
    batch = objective.read(last.output["logits"], targets, cross_entropy=True, selected=selected)
    proj = objective.cross_entropy(batch)
    own = {"emb": proj, "proj": proj, "rec": earlier["rec"]} if "rec" in earlier else {"proj": proj}
    added: Terms = objective.added(batch)
    return own | added | earlier


@eager
def total(model: Any, terms: Terms, targets: Targets) -> Tensor:
    """In eval mode L_proj alone: the cross-entropy of the returned logits, which no answer has leaked into."""
    if not model.training:
        loss = terms["proj"].clone()
        if loss.requires_grad and len(terms) > 1:
            loss.register_hook(guards.warn_backward)
        return loss
    config = model.config
    weights = {"emb": config.emb_weight, "proj": config.proj_weight, "rec": config.rec_weight, "router": 1, "length": 1}
    weights |= {name: getattr(model, f"num_{name}").loss_weight for name in config.heads}
    digit_losses: Tensor = model.objective.weigh(terms, terms["proj"], targets)
    return sum((weight * terms[name] for name, weight in weights.items() if name in terms), digit_losses)
