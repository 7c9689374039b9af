"""L_rec, the loss on the predicted length, and the guards against routes that would lose terms of the objective."""

import warnings

from torch import Tensor
from torch.nn import functional as F

from numvalue.errors import NumValueError

LABELS_WITHHELD = (
    "The model was trained without labels, so L_emb and L_rec would be lost and the prompt's numbers would not "
    "be given. Pass labels= and use the returned loss. Trainer withholds the labels when it has a "
    "compute_loss_func or a label_smoothing_factor: remove those. For digit losses, use attach(..., losses=...)."
)


def reconstruction(projected: Tensor, embedded: Tensor, counted: Tensor) -> Tensor:
    """The summed cosine distance of proj(h) from f(x), both (N, E), over the numbers that are `counted`."""
    distance = 1 - F.cosine_similarity(projected.float(), embedded.detach().to(projected.device).float())
    return (distance * counted.to(distance.device)).sum()


def length_loss(logits: Tensor, lengths: Tensor, counted: Tensor) -> Tensor:
    """The summed cross-entropy of `logits` (N, PLACES) against the counts of whole digits (N,), from 1."""
    losses = F.cross_entropy(logits.float(), lengths.to(logits.device) - 1, reduction="none")
    return (losses * counted.to(losses.device)).sum()


def refuse_backward(gradient: Tensor) -> None:
    """A hook for logits that were computed in training mode without labels."""
    raise NumValueError(f"{LABELS_WITHHELD} For gradients of the logits alone, call model.eval() first.")


def warn_backward(gradient: Tensor) -> None:
    """A hook for a loss that was computed in eval mode."""
    warnings.warn(
        "In eval mode the loss is L_proj alone, so this step loses L_emb and L_rec. Call model.train() first.",
        stacklevel=1,
    )
