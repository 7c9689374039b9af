"""Read a few entries of large logits, for one gradient of their size.

Each ordinary index into the logits would fill a gradient of their whole size, and those would then be added up.
That, not the arithmetic on ten digits, is what a digit loss costs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def read_logits(logits: Tensor, places: Tensor, tokens: Tensor, normalised: Tensor | bool) -> tuple[Tensor, Tensor]:
    """(P,) logits and (P,) log-probabilities of `tokens` (P,) at `places` (P,), in float32 or better.

    `logits` are (B, T, V), and places count through B × T. The softmax is taken at every place if `normalised` is
    True, or at the ascending places that it lists. If it is False, the log-probabilities mean nothing.
    """
    return _Read.apply(logits, places, tokens, normalised)


def _zeros(shape: torch.Size, like: Tensor) -> Tensor:
    """On the CPU, numpy's `calloc` takes about half the time of torch's fill."""
    if like.is_cpu and like.dtype == torch.float32 and not torch.compiler.is_compiling():
        return torch.from_numpy(np.zeros(shape, np.float32))
    return like.new_zeros(shape)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, places: Tensor, tokens: Tensor, normalised: Tensor | bool
    ) -> tuple[Tensor, Tensor]:
        dtype, length = torch.promote_types(logits.dtype, torch.float32), logits.shape[1]
        picked = logits[places // length, places % length, tokens].to(dtype)
        ctx.shape = logits.shape
        if normalised is False:
            ctx.save_for_backward(places, tokens, None, None, None)
            return picked, torch.zeros_like(picked)

        if isinstance(normalised, Tensor):
            subset, owners = normalised, torch.searchsorted(normalised, places)
            flat = logits.is_contiguous()
            rows = logits.flatten(0, 1).index_select(0, subset) if flat else logits[subset // length, subset % length]
            tops = rows.amax(-1)
            rows = rows.to(dtype)
            probabilities = torch.softmax(rows, -1, out=rows)
        else:
            subset, owners, tops = None, places, logits.amax(-1).flatten()
            probabilities = logits.softmax(-1, dtype=dtype).flatten(0, 1)
        ctx.save_for_backward(places, tokens, subset, owners, probabilities)
        # By way of the top token: a small probability of its own may have rounded to zero.
        return picked, picked - tops[owners].to(dtype) + probabilities.amax(-1).log()[owners]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, of_logits: Tensor, of_logs: Tensor) -> tuple[Tensor, None, None, None]:
        places, tokens, subset, owners, probabilities = ctx.saved_tensors
        # No view is returned, so that autograd can add other gradients of the logits in place.
        if probabilities is None:
            gradient = _zeros(ctx.shape, of_logits)
        else:
            of_logits = of_logits + of_logs
            scale = of_logs.new_zeros(len(probabilities)).index_add_(0, owners, -of_logs)[:, None]
            if subset is None:
                gradient = probabilities.view(ctx.shape) * scale.view(*ctx.shape[:2], 1)
            else:
                gradient = _zeros(ctx.shape, of_logits)
                gradient.flatten(0, 1).index_add_(0, subset, probabilities * scale)
        gradient.view(-1).index_add_(0, places * ctx.shape[2] + tokens, of_logits)
        return gradient, None, None, None
