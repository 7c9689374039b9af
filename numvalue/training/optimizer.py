"""Muon for the blocks' matrices and AdamW for the rest, as one optimizer that `Trainer` can save and resume.

Muon is by Keller Jordan and others (2024), and the iteration's coefficients are theirs.
`torch.optim.Muon` is not used because it iterates in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from numvalue.modeling.wrapper import WrapperConfig
from numvalue.training.fsdp import shard_like, whole
from numvalue.training.recipe import Muon


def orthogonalize(matrices: Tensor) -> Tensor:
    """(K, M, N) float32 with the singular values of each matrix moved close to 1, by Newton-Schulz steps."""
    tall = matrices.shape[1] > matrices.shape[2]
    x = (matrices.mT if tall else matrices).float()
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x.mT if tall else x


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that a group with a `muon_momentum` takes Muon's step, with Nesterov momentum."""

    transposed: frozenset[Tensor] = frozenset()  #: the matrices that are stored as (in, out), as GPT-2's are

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        for group in groups:
            if "muon_momentum" in group:
                self._muon_step(group)
        self.param_groups = [group for group in groups if "muon_momentum" not in group]
        try:
            super().step()
        finally:
            self.param_groups = groups

    def _muon_step(self, group: dict[str, Any]) -> None:
        momentum, rate = group["muon_momentum"], group["lr"]
        alike = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), average=torch.zeros_like(weight))  # AdamW loads a step
                state["average"].lerp_(weight.grad, 1 - momentum)
                alike[weight.shape, weight.device].append((weight, weight.grad.lerp(state["average"], momentum)))
        for (shape, _), pairs in alike.items():
            steps = orthogonalize(torch.stack([whole(direction) for _, direction in pairs]))
            for (weight, _), step in zip(pairs, steps, strict=True):
                outputs, inputs = reversed(shape) if weight in self.transposed else shape
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(shard_like(weight, step), alpha=-rate * max(1, outputs / inputs) ** 0.5)


def adam_options(arguments: Any) -> dict[str, Any]:
    rate, betas = arguments.learning_rate, (arguments.adam_beta1, arguments.adam_beta2)
    return {"lr": rate, "betas": betas, "eps": arguments.adam_epsilon, "weight_decay": arguments.weight_decay}


def muon_optimizer(model: Any, muon: Muon, arguments: Any) -> MuonAdamW:
    parts = split_parameters(model)
    own = {"lr": muon.learning_rate, "weight_decay": muon.weight_decay, "muon_momentum": muon.momentum}
    groups: list[dict[str, Any]] = [  # Trainer logs the first one's rate
        {"params": [weight for weight in parts["rest"] if weight.ndim < 2], "weight_decay": 0.0},
        {"params": [weight for weight in parts["rest"] if weight.ndim >= 2]},
        {"params": parts["embeddings"], "lr": muon.embedding_learning_rate or arguments.learning_rate},
        {"params": parts["matrices"], **own},
    ]
    optimizer = MuonAdamW(groups, **adam_options(arguments), foreach=True)
    optimizer.transposed = frozenset(layer.weight for layer in model.modules() if isinstance(layer, Conv1D))
    return optimizer


def split_parameters(model: Any) -> dict[str, list[nn.Parameter]]:
    """The trainable parameters as `embeddings`, the backbone's other `matrices` but its output layer, and `rest`."""
    backbone = model.backbone if isinstance(model.config, WrapperConfig) else model
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    matrices = {weight for weight in backbone.parameters() if weight.ndim == 2}
    matrices.difference_update(backbone.get_output_embeddings().parameters())
    parts: dict[str, list[nn.Parameter]] = {"embeddings": [], "matrices": [], "rest": []}
    for weight in model.parameters():
        if weight.requires_grad:
            parts["embeddings" if weight in embeddings else "matrices" if weight in matrices else "rest"].append(weight)
    return parts
