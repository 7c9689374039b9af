"""A recipe's `training` section as `TrainingArguments`, tried before the run writes anything."""

import logging
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env, patch_environment
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer, TrainingArguments, get_scheduler, set_seed
from transformers.integrations import get_reporting_integration_callbacks

from numvalue import processes
from numvalue.errors import NumValueError, explaining, suggest
from numvalue.eval.quantities import NUMERIC
from numvalue.eval.report import METRICS
from numvalue.training.data import loader_options
from numvalue.training.fsdp import check_fsdp
from numvalue.training.optimizer import adam_options
from numvalue.training.recipe import Recipe

logger = logging.getLogger(__name__)

TEXT_METRICS = ("bits_per_byte", "number_bits_per_byte", "other_bits_per_byte")
_DEFAULTS = {
    "logging_steps": 0.02,
    "eval_strategy": "steps",
    "eval_steps": 0.1,
    "save_steps": 0.1,
    "save_total_limit": 2,
    "per_device_eval_batch_size": 64,
    "disable_tqdm": False,
    "logging_nan_inf_filter": False,
}
_UNSUPPORTED = {
    "deepspeed": "Set fsdp: true to shard the model",
    "parallelism_config": "Set fsdp: true to shard the model",
    "save_on_each_node": "Put --out on a file system that all machines share",
}


class RunArguments(TrainingArguments):
    """One GPU for each process. With more, `Trainer` would use `DataParallel` and a larger batch."""

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


def connect(recipe: Recipe) -> None:
    """Join the other processes of the launch, as the recipe asks."""
    given = recipe.training.arguments
    processes.join(cpu=_on_cpu(recipe), backend=given.get("ddp_backend"), seconds=given.get("ddp_timeout", 1800))


def compiles_blocks(recipe: Recipe) -> bool:
    """Whether to compile block by block. A recipe that names a backend or mode gets `Trainer`'s own way."""
    given = recipe.training.arguments
    own_way = given.get("torch_compile_backend") or given.get("torch_compile_mode")
    return bool(given.get("torch_compile")) and not own_way and _on_cpu(recipe)


def best_metric(recipe: Recipe) -> str:
    return str(recipe.training.arguments.get("metric_for_best_model")).removeprefix("eval_")


def build_arguments(recipe: Recipe, folder: Path, *, evaluates: bool) -> TrainingArguments:
    cpu = _on_cpu(recipe)
    values: dict[str, Any] = {
        **_DEFAULTS,
        "dataloader_pin_memory": torch.cuda.is_available() and not cpu,
        **recipe.training.arguments,
        "remove_unused_columns": False,
        "push_to_hub": False,  # `record.push` does it
    }
    if not evaluates:
        values["eval_strategy"] = "no"
    if (metric := best_metric(recipe)) in ("dlength", *TEXT_METRICS) or (metric in NUMERIC and not NUMERIC[metric][1]):
        values.setdefault("greater_is_better", False)
    _refuse_unsupported(values)
    environment = {}
    if cpu:
        values["use_cpu"] = True  # without it, bf16 is refused, and each of several processes would train alone
    if compiles_blocks(recipe):
        values["torch_compile"] = False  # `RecipeTrainer` does it
    if cpu and processes.count() > 1:
        environment["ACCELERATE_TORCH_DEVICE"] = "cpu"  # not cpu:0, where torch.load cannot put an optimizer
    kinds = ValueError, TypeError, RuntimeError, ImportError
    with explaining("The recipe's training section needs mending:", "", *kinds):
        with patch_environment(**environment):
            arguments = RunArguments(output_dir=str(folder), **values)
        _rehearse(arguments)
    check_fsdp(arguments, recipe)
    if processes.count() == 1 and arguments.device.type == "cuda" and (gpus := torch.cuda.device_count()) > 1:
        logger.warning(
            "Training on one of %d GPUs. To use all: torchrun --nproc_per_node %d -m numvalue train ...", gpus, gpus
        )
    return arguments


def _rehearse(arguments: TrainingArguments) -> None:
    """Try the settings that `Trainer` would check only once the run has begun."""
    metric, known = arguments.metric_for_best_model, ["loss", *METRICS, *NUMERIC, *TEXT_METRICS]
    if metric is not None and (name := str(metric).removeprefix("eval_")) not in known:
        raise ValueError(f"metric_for_best_model is {metric!r}, which a run does not measure. {suggest(name, known)}")
    if arguments.train_sampling_strategy not in ("random", "sequential"):
        raise ValueError("train_sampling_strategy must be random or sequential.")
    if arguments.accelerator_config.split_batches or arguments.accelerator_config.dispatch_batches:
        raise ValueError("each process takes its own batches. Remove split_batches and dispatch_batches.")
    set_seed(arguments.seed)
    DataLoader(TensorDataset(torch.zeros(1)), **loader_options(arguments))
    Trainer.get_optimizer_cls_and_kwargs(arguments, torch.nn.Linear(1, 1))  # imports the optimizer's package
    optimizer = torch.optim.AdamW([torch.zeros(1, requires_grad=True)], **adam_options(arguments))
    get_scheduler(arguments.lr_scheduler_type, optimizer, 0, max(arguments.max_steps, 1), arguments.lr_scheduler_kwargs)
    for tracker in get_reporting_integration_callbacks(arguments.report_to):
        tracker()


def _on_cpu(recipe: Recipe) -> bool:
    asked = recipe.training.arguments.get("use_cpu") or parse_flag_from_env("ACCELERATE_USE_CPU")
    return bool(asked) or processes.accelerator() is None


def _refuse_unsupported(values: dict[str, Any]) -> None:
    given = {"deepspeed": parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"), **values}
    for name, remedy in _UNSUPPORTED.items():
        if given.get(name):
            raise NumValueError(f"numvalue train does not support {name}. {remedy}.")
