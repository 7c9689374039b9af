"""Losses as modules for any training loop."""

from typing import Any

import torch
from torch import Tensor

from numvalue.errors import NumValueError
from numvalue.losses.base import build
from numvalue.losses.composite import Composite, CrossEntropy, Losses, TermSet
from numvalue.losses.targets import Targets


class Single(TermSet):
    def __init__(self, name: str, tokenizer: Any, shift: bool, options: dict[str, Any]) -> None:
        term = build(name, options)
        super().__init__({name: term})
        self.name, self.shift = name, _checked(shift)
        self.use(tokenizer)

    def forward(self, logits: Tensor, labels: Tensor, *, weights: Tensor | None = None) -> Tensor:
        term, targets = self.terms[self.name], Targets(labels, shift=self.shift, weights=weights)
        with torch.autocast(logits.device.type, enabled=False):
            return term(self.read(logits, targets, cross_entropy=term.replaces_cross_entropy))


class Combined(Composite):
    def __init__(self, tokenizer: Any, shift: bool, losses: Losses | None, cross_entropy: CrossEntropy | None) -> None:
        super().__init__(losses, cross_entropy)
        self.shift = _checked(shift)
        self.loss_terms: dict[str, Tensor] = {}  #: of the last call, before their weights, detached
        self.use(tokenizer)

    def forward(
        self,
        logits: Tensor,
        labels: Tensor,
        *,
        weights: Tensor | None = None,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor:
        return self.of(logits, Targets(labels, shift=self.shift, weights=weights, total=num_items_in_batch))

    def of(self, logits: Tensor, targets: Targets, *, selected: bool = False) -> Tensor:
        batch = self.read(logits, targets, cross_entropy=True, selected=selected)
        main, added = self.cross_entropy(batch), self.added(batch)
        self.loss_terms = {name: term.detach().clone() for name, term in {"cross_entropy": main, **added}.items()}
        return main + self.weigh(added, main, targets) if self.training else main


def create(name: str, tokenizer: Any, *, shift: bool, **options: Any) -> torch.nn.Module:
    """One loss, unweighted, as a module that is called as `(logits, labels, *, weights=None)`.

    Args:
        shift: True if `labels` (B, T) are a causal LM's, so that `logits[:, t]` predicts `labels[:, t + 1]`.
            False if they are aligned with `logits` (B, T, V) already, as an encoder-decoder's are.
        options: the loss's own. `docs/losses.md` lists them.

    `weights` (B, T) belong to the labels, and 0 takes a label out of the digit loss.
    """
    return Single(name, tokenizer, shift, options)


def combine(
    tokenizer: Any, *, shift: bool, losses: Losses | None = None, cross_entropy: CrossEntropy | None = None
) -> torch.nn.Module:
    """The whole loss, as a module that is called as `(logits, labels, *, weights=None, num_items_in_batch=None)`.

    It is the cross-entropy, or what replaces it, and the weighted `losses`. In eval mode it is the plain
    cross-entropy alone. `loss_terms` holds the terms of the last call by name.
    """
    return Combined(tokenizer, shift, losses, cross_entropy)


def _checked(shift: object) -> bool:
    if not isinstance(shift, bool):
        raise NumValueError(f"shift is {shift!r}. Give True for a causal LM's labels, and False for aligned ones.")
    return shift
