"""The training objective, and the guards against routes that would lose its terms."""

import warnings

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.errors import NumValueError

IGNORE = -100

LABELS_WITHHELD = (
    "The model was trained without labels, so L_emb and L_rec would be lost and the prompt's numbers would not "
    "be given. Pass labels= and use the returned loss. Trainer withholds the labels when it has a "
    "compute_loss_func or a label_smoothing_factor: remove those."
)


class Targets:
    """The labelled positions of a batch.

    Every term is a sum divided by `total`, the labelled tokens of the whole optimizer step, so that
    micro-batches add up to one large batch.
    """

    def __init__(self, labels: Tensor, num_items_in_batch: Tensor | int | None) -> None:
        shifted = F.pad(labels[:, 1:], (0, 1), value=IGNORE)
        self.places = (shifted != IGNORE).nonzero(as_tuple=True)
        self.ids = shifted[self.places]
        total = len(self.ids) if num_items_in_batch is None else num_items_in_batch
        self.total = torch.as_tensor(total, device=labels.device).reshape(()).clamp(min=1)

    def select(self, tensor: Tensor) -> Tensor:
        """(B, T, X) to (1, M, X): the positions that predict a label."""
        rows, columns = self.places
        return tensor[rows.to(tensor.device), columns.to(tensor.device)][None]

    def share(self, total: Tensor) -> Tensor:
        return total.to(self.total.device) / self.total

    def cross_entropy(self, selected_logits: Tensor) -> Tensor:
        logits = selected_logits[0].float()
        return self.share(F.cross_entropy(logits, self.ids.to(logits.device), reduction="sum"))

    def reconstruction(self, projected: Tensor, embedded: Tensor, counted: Tensor) -> Tensor:
        """The cosine distance of proj(h) from f(x), both (N, E), over the numbers that are `counted`."""
        distance = 1 - F.cosine_similarity(projected.float(), embedded.detach().to(projected.device).float())
        return self.share((distance * counted.to(distance.device)).sum())


def refuse_backward(gradient: Tensor) -> None:
    """A hook for logits that were computed in training mode without labels."""
    raise NumValueError(f"{LABELS_WITHHELD} For gradients of the logits alone, call model.eval() first.")


def warn_backward(gradient: Tensor) -> None:
    """A hook for a loss that was computed in eval mode."""
    warnings.warn(
        "In eval mode the loss is L_proj alone, so this step loses L_emb and L_rec. Call model.train() first.",
        stacklevel=1,
    )
