"""What FSDP needs beyond `Trainer`'s own support: whole weights for answering, saving and Muon."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch import Tensor
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel, TrainingArguments

from numvalue.errors import NumValueError
from numvalue.training.recipe import Recipe


def check_fsdp(arguments: TrainingArguments, recipe: Recipe) -> None:
    """Refuse FSDP where accelerate would leave it out in silence, and in forms that a run cannot use."""
    if not arguments.fsdp and not parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return
    if recipe.lora is not None or recipe.warmup_steps or recipe.method.has_own_weights:
        raise NumValueError(
            "A run cannot join FSDP with lora, method.warmup_steps or a rival's own weights. Remove those, or leave "
            "out training.fsdp and --use_fsdp: several processes then train with DDP."
        )
    if not _can_shard(arguments):
        raise NumValueError(
            "FSDP needs GPUs, and a start by torchrun or accelerate launch. "
            "Leave out training.fsdp and --use_fsdp: several processes then train with DDP."
        )
    plugin = FullyShardedDataParallelPlugin(**(arguments.fsdp_plugin_args or {}))
    if plugin.fsdp_version != 2 or "FULL" not in str(plugin.state_dict_type) or plugin.cpu_ram_efficient_loading:
        raise NumValueError(
            "A run needs FSDP version 2, with FULL_STATE_DICT and without cpu_ram_efficient_loading. These are the "
            "defaults of training.fsdp: true. With accelerate launch --use_fsdp, add: --fsdp_version 2 "
            "--fsdp_state_dict_type FULL_STATE_DICT --fsdp_cpu_ram_efficient_loading false"
        )


def _can_shard(arguments: TrainingArguments) -> bool:
    return arguments.device.type != "cpu" and torch.distributed.is_initialized()


class WholeCopy:
    """An unsharded twin of a model, made before FSDP wraps it, and kept in the host's memory.

    With it, each process can generate for as long as its own prompts need, without the others.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        shared = (model.config, model.config.get_text_config(), model.generation_config)  # Trainer still edits them
        self._twin = copy.deepcopy(model, {id(each): each for each in shared}).cpu().eval()

    @torch.no_grad()
    def update(self, sharded: Any) -> PreTrainedModel:
        """The twin, with the present weights. Every process must call this."""
        weights: Any = get_model_state_dict(sharded)  # with the names that they had before any wrapping
        for name, tensor in self._twin.state_dict().items():
            tensor.copy_(whole(weights[name]))
        return self._twin

    @contextmanager
    def on_device(self, sharded: Any, device: torch.device) -> Iterator[PreTrainedModel]:
        try:
            yield self.update(sharded).to(device)
        finally:
            self._twin.cpu()


def whole(tensor: Tensor) -> Tensor:
    """All of a tensor. If it is sharded, every process must call this."""
    if not isinstance(tensor, DTensor):
        return tensor
    return cast(DTensor, tensor.to(tensor.device_mesh.device_type)).full_tensor()  # it may be offloaded


def own_shard(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, which each process has whole, with the shards, device and dtype of `weight`."""
    if isinstance(weight, DTensor):
        tensor = distribute_tensor(tensor, weight.device_mesh, weight.placements, src_data_rank=None)
    return tensor.to(weight.device, weight.dtype)
