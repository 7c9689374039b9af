"""Muon for the blocks' matrices and AdamW for the rest, as one optimizer that `Trainer` can save and resume.

Muon is by Keller Jordan and others (2024), and the iteration's coefficients are theirs.
`torch.optim.Muon` is not used because it iterates in bfloat16, which many CPUs only emulate.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
    former_groups: Sequence[list[nn.Parameter]] = ()  #: each one's weights, from before Muon took the experts

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A run goes on with the groups that it began with."""
        if not state_dict["param_groups"][-1].get("takes_experts"):
            for group, weights in zip(self.param_groups, self.former_groups, strict=False):
                group["params"] = weights
        super().load_state_dict(state_dict)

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
        alike = defaultdict[Any, list[Any]](list)
        for weight in group["params"]:
            if weight.grad is not None:
                state = self.state[weight]
                if not state:
                    state.update(step=torch.zeros(()), average=torch.zeros_like(weight))  # AdamW loads a step
                state["average"].lerp_(weight.grad, 1 - momentum)
                # Matrices of one shape are stacked. A layer's experts, (E, M, N), are a stack already.
                alike[(weight.shape, weight.device) if weight.ndim == 2 else id(weight)].append(weight)
        for weights in alike.values():
            directions = torch.stack([whole(each.grad.lerp(self.state[each]["average"], momentum)) for each in weights])
            steps = orthogonalize(directions.flatten(0, -3)).reshape(directions.shape)
            for weight, step in zip(weights, steps, strict=True):
                outputs, inputs = reversed(weight.shape[-2:]) if weight in self.transposed else weight.shape[-2:]
                weight.mul_(1 - rate * group["weight_decay"])
                weight.add_(shard_like(weight, step), alpha=-rate * max(1, outputs / inputs) ** 0.5)


def adam_options(arguments: Any) -> dict[str, Any]:
    rate, betas = arguments.learning_rate, (arguments.adam_beta1, arguments.adam_beta2)
    return {"lr": rate, "betas": betas, "eps": arguments.adam_epsilon, "weight_decay": arguments.weight_decay}


def muon_optimizer(model: Any, muon: Muon, arguments: Any) -> MuonAdamW:
    own = {"lr": muon.learning_rate, "weight_decay": muon.weight_decay, "muon_momentum": muon.momentum}
    settings: list[dict[str, Any]] = [  # Trainer logs the first one's rate
        {"weight_decay": 0.0},
        {},
        {"lr": muon.embedding_learning_rate or arguments.learning_rate},
        {**own, "takes_experts": True},
    ]
    groups = [{"params": weights, **each} for weights, each in zip(split_parameters(model), settings, strict=True)]
    # Off a CPU, a fused optimizer is expected to undo fp16's loss scaling itself, which Muon's step does not.
    optimizer = MuonAdamW(groups, **adam_options(arguments), fused=arguments.use_cpu, foreach=not arguments.use_cpu)
    optimizer.former_groups = split_parameters(model, lambda layer, name, weight: weight.ndim == 2)
    stored_in_out = (layer for layer in model.modules() if _is_transposed(layer))
    optimizer.transposed = frozenset(weight for layer in stored_in_out for weight in layer.parameters(recurse=False))
    return optimizer


def _holds_matrices(layer: nn.Module, name: str, weight: Tensor) -> bool:
    """One, or one for each expert. The experts' biases and a convolution's kernel only have such shapes."""
    if weight.ndim == 3:
        return not isinstance(layer, nn.Conv1d) and min(weight.shape[1:]) > 1
    return weight.ndim == 2 and not name.endswith("bias")


def _is_transposed(layer: nn.Module) -> bool:
    up, down = (getattr(layer, name, None) for name in ("gate_up_proj", "down_proj"))
    if isinstance(up, Tensor) and isinstance(down, Tensor):  # Llama 4's experts do not say
        return up.shape[-1] == 2 * down.shape[-2]
    return isinstance(layer, Conv1D) or bool(getattr(layer, "is_transposed", False))


class Groups(NamedTuple):
    vectors: list[nn.Parameter]
    rest: list[nn.Parameter]
    embeddings: list[nn.Parameter]
    matrices: list[nn.Parameter]  #: the backbone's, but for its output layer


def split_parameters(model: Any, is_matrix: Callable[[nn.Module, str, Tensor], bool] = _holds_matrices) -> Groups:
    """The trainable parameters. Muon takes the `matrices`."""
    backbone = model.backbone if isinstance(model.config, WrapperConfig) else model
    embeddings = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    owned = ((layer, *named) for layer in backbone.modules() for named in layer.named_parameters(recurse=False))
    matrices = {weight for layer, name, weight in owned if is_matrix(layer, name, weight)}
    matrices.difference_update(backbone.get_output_embeddings().parameters())
    groups = Groups([], [], [], [])
    for weight in (each for each in model.parameters() if each.requires_grad):
        other = groups.vectors if weight.ndim < 2 else groups.rest
        (groups.embeddings if weight in embeddings else groups.matrices if weight in matrices else other).append(weight)
    return groups
