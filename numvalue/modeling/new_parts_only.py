"""`warm_up`: steps that train only the parts that `attach` added."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from numvalue.errors import NumValueError
from numvalue.modeling.model import NumValueForCausalLM


@contextmanager
def warm_up(model: nn.Module) -> Iterator[None]:
    """Inside, an optimizer's step changes only the encoder, the heads and the `<num>` output row.

    `model` may be wrapped by peft or DDP. The other weights get gradients of zero, and the optimizer does not see
    them. Nothing is frozen, so one optimizer and one DDP wrapper serve before and after.
    """
    inner = next((each for each in model.modules() if isinstance(each, NumValueForCausalLM)), None)
    if inner is None:
        raise NumValueError(f"warm_up trains the parts that attach adds, and {type(model).__name__} has none.")
    if any(isinstance(each, DTensor | FullyShardedDataParallel) for each in (*model.parameters(), *model.modules())):
        raise NumValueError("warm_up cannot hold sharded weights still. Warm up before FSDP wraps the model.")
    row = inner.config.num_token_id
    head = dict(inner.get_output_embeddings().named_parameters()) if inner.config.num_token else {}
    own = {weight for name, weight in head.items() if "trainable_tokens_delta" in name}  # peft keeps the row apart
    rowed = {weight for weight in head.values() if weight.requires_grad} - own
    held = {weight for weight in inner.backbone.parameters() if weight.requires_grad} - own - rowed
    before: dict[Tensor, Tensor] = {}
    optimizers: set[Optimizer] = set()

    def before_step(optimizer: Optimizer, *_: Any) -> None:
        optimizers.add(optimizer)
        for weight in held:
            weight.grad = None  # with a zero, it would still decay
        before.update({weight: weight.detach().clone() for weight in rowed})

    @torch.no_grad()
    def after_step(*_: Any) -> None:
        while before:
            weight, kept = before.popitem()
            kept[row] = weight[row]
            weight.copy_(kept)

    with ExitStack() as hooks:
        for weight in held | rowed:
            hooks.enter_context(weight.register_hook(partial(_only, [row] if weight in rowed else [])))
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        hooks.enter_context(register_optimizer_step_post_hook(after_step))
        yield
    for optimizer in optimizers:
        for weight in rowed:
            optimizer.state.pop(weight, None)  # Adam has averaged zeros for the other rows, and would overshoot


def _only(rows: list[int], gradient: Tensor) -> Tensor:
    kept = torch.zeros_like(gradient)
    if rows:
        kept[rows] = gradient[rows]
    return kept
