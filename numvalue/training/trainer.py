"""`Trainer` with a recipe's batches, optimizer, warm-up and logs. It saves nothing: `run_trainer.py` adds that."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from numvalue import processes
from numvalue.modeling.new_parts_only import warm_up
from numvalue.training.arguments import compiles_blocks
from numvalue.training.batch_loss import BatchLoss
from numvalue.training.compiled_blocks import CompiledBlocks
from numvalue.training.data import Batches, loader_options
from numvalue.training.fsdp import WholeCopy
from numvalue.training.logs import Terms, check_finite
from numvalue.training.optimizer import muon_optimizer
from numvalue.training.recipe import Recipe


class Task(NamedTuple):
    """What a trainer is to learn from, and how it is judged."""

    rows: Any  #: a sequence, or a dataset with a length
    collate: Callable[[Any], dict[str, Tensor]]
    loss: BatchLoss
    evaluate: Callable[[PreTrainedModel], dict[str, float]]  #: the periodic scores. Every process calls it
    shuffle: bool = False


class _Schedule(TrainerCallback):
    """The warm-up goes by the step alone, and ends before that step is saved, so a run resumes exactly."""

    def __init__(self, steps: int) -> None:
        self.steps, self.stack = steps, ExitStack()

    def on_train_begin(self, args: Any, state: Any, control: Any, model: Any, **kwargs: Any) -> None:
        state.compute_steps(args, state.max_steps)  # log and save as the recipe says, not as a checkpoint does
        if state.global_step < self.steps:
            self.stack.enter_context(warm_up(model))

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step == self.steps:
            self.stack.close()


class RecipeTrainer(Trainer):
    optimizer: torch.optim.Optimizer | None
    control: Any

    def __init__(self, model: Any, tokenizer: Any, arguments: Any, recipe: Recipe, task: Task) -> None:
        callbacks = list(getattr(task.loss, "callbacks", ()))
        # Trainer insists on an eval_dataset, which our `evaluate` does not read.
        super().__init__(model, arguments, task.collate, task.rows, (), tokenizer, callbacks=callbacks)
        self.task, self._muon = task, recipe.training.muon
        self.model_accepts_loss_kwargs = True  # so that Trainer counts a step's labels, whatever the backbone takes
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.terms = Terms(scaled_gradients=self.accelerator.scaler is not None)
        self._schedule = _Schedule(recipe.warmup_steps)
        self.add_callback(self.terms)
        self.add_callback(self._schedule)
        self._whole = WholeCopy(self.model) if self.is_fsdp_enabled else None
        self._compiled = CompiledBlocks(self.model).active if compiles_blocks(recipe) else nullcontext
        self.batches = Batches(len(task.rows), self.args, shuffle=task.shuffle, epoch=self._epoch)
        for name in ("logging_steps", "eval_steps", "save_steps"):  # as a checkpoint has them, or resuming warns
            if 0 < (share := getattr(self.args, name) or 0) < 1:
                setattr(self.args, name, math.ceil(self.batches.last_step * share))

    def fit(self, checkpoint: Path | None = None) -> PreTrainedModel:
        """Train to the last step, and return the whole model."""
        if not processes.is_main():
            torch.manual_seed(self.args.seed + processes.rank())  # its own dropout
        with self._schedule.stack:
            self.train(resume_from_checkpoint=checkpoint and str(checkpoint))
        check_finite(self.model.parameters(), "the weights", self.state.global_step)
        return self.model if self._whole is None else self._whole.update(self.model).to(self.args.device)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._muon is not None and self.optimizer is None:
            self.optimizer = muon_optimizer(self.model, self._muon, self.args)
        return super().create_optimizer(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        options = loader_options(self.args)
        return DataLoader(self.train_dataset, batch_sampler=self.batches, collate_fn=self.data_collator, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        with processes.together():
            batches = list(islice(epoch_iterator, num_batches))
        return super().get_batch_samples(iter(batches), num_batches, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._compiled():  # also in the backward pass, where gradient checkpointing runs the blocks again
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        output = self.task.loss(self.model, model, inputs, num_items_in_batch)
        count, across = self.args.world_size, self.args.average_tokens_across_devices
        terms = {f"loss_{name}": term if across else term / count for name, term in output["loss_terms"].items()}
        self.terms.add({"loss": output["loss"], **terms})
        if "fallback_count" in output:
            self.terms.add({"fallback_count": output["fallback_count"]})
        loss: torch.Tensor = output["loss"]
        return loss * count if across else loss  # the processes' gradients are averaged, and these shares must add up

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs.update(self.terms.take())
        with processes.together():
            super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """In place of `Trainer`'s loop, whose mean of the batches' means depends on the number of processes."""
        if hasattr(self.optimizer, "eval"):  # a schedule-free one
            self.optimizer.eval()  # type: ignore[union-attr]
        start = time.monotonic()
        whole = nullcontext(self.model) if self._whole is None else self._whole.on_device(self.model, self.args.device)
        with whole as model, self.accelerator.autocast(), torch.no_grad():
            metrics = {f"eval_{name}": value for name, value in self.task.evaluate(model.eval()).items()}
        self.log(metrics | {"eval_runtime": round(time.monotonic() - start, 4)})
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def _epoch(self) -> int:
        return int(self.state.global_step // self.batches.epoch_steps)
