"""`Trainer`, with each kind of model's loss, evaluation by generating, Muon, and safe stops."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PrinterCallback, ProgressCallback, Trainer, TrainerCallback
from transformers.trainer_utils import EvalLoopOutput

from numvalue import processes
from numvalue.eval.quantities import NUMERIC
from numvalue.eval.report import METRICS
from numvalue.eval.runner import answer
from numvalue.inference.complete import Questions
from numvalue.losses.modules import Combined
from numvalue.losses.targets import IGNORE, Targets
from numvalue.losses.trainer import TrainerLoss
from numvalue.modeling.backbone import packing
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, router_loss, run_backbone
from numvalue.modeling.new_parts_only import warm_up
from numvalue.training import checkpoints
from numvalue.training.arguments import compiles_blocks
from numvalue.training.checkpoints import Interrupts
from numvalue.training.compiled_blocks import CompiledBlocks
from numvalue.training.data import Batches, loader_options
from numvalue.training.fsdp import WholeCopy
from numvalue.training.logs import Terms, check_finite
from numvalue.training.optimizer import muon_optimizer
from numvalue.training.recipe import Method, Recipe

logger = logging.getLogger(__name__)

#: `(model, wrapped, batch, total)` to the batch's `loss` and `loss_terms`, as parts of a mean over `total` labels.
#: `wrapped` is `model` inside DDP or `torch.compile`, or `model` itself.
BatchLoss = Callable[[Any, Any, dict[str, Tensor], Tensor | None], Mapping[str, Any]]


def build_batch_loss(tokenizer: Any, method: Method, smoothing: float) -> BatchLoss:
    """No kind of model builds logits at a position that predicts no label."""
    if method.attaches:
        return partial(_own_loss, set())
    if method.has_own_weights:
        return lambda model, wrapped, batch, total: wrapped(**batch, num_items_in_batch=total)
    return _PlainLoss(Combined(tokenizer, True, method.losses, method.cross_entropy), smoothing)


def _own_loss(told: set[str], model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Any:
    if model.training:
        model.objective.share_buffers()  # as DDP does, and FSDP does not
    readable = None if model.config.num_token else batch["labels"] == IGNORE  # no <num> parts prompt and answer
    output = wrapped(**batch, readable=readable, loss_only=True, num_items_in_batch=total)
    kind, _, reason = model.last_second_pass
    if model.training and kind != "none" and kind not in told:
        told.add(kind)
        logger.info("The second pass %s.", f"runs in full: {reason}" if reason else "shares the first one's prefix")
    return output


class _PlainLoss:
    def __init__(self, module: Combined, smoothing: float) -> None:
        self.module, self._smoothing = module, smoothing
        saver = TrainerLoss(module).callback  # refuses a loss with weights of its own
        self.callbacks = (saver,) if module.state_dict() else ()

    def __call__(self, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Mapping[str, Any]:
        targets = Targets(batch["labels"], shift=True, total=total)
        feed = BackboneInputs(batch["input_ids"], batch.get("attention_mask"), batch.get("position_ids"))
        request = Request(feed, targets.select)
        if packed := packing.read(model, *feed[:3], dict(request.inputs)):
            request = request._replace(inputs=packed.inputs)
        output = run_backbone(model, request, wrapped).output
        logits, terms = output["logits"], {}
        if self._smoothing and model.training:
            total = F.cross_entropy(logits[0].float(), targets.ids, label_smoothing=self._smoothing, reduction="sum")
            loss = targets.share(total)
        else:
            loss = self.module.to(logits.device).train(model.training).of(logits, targets, selected=True)
            terms = dict(self.module.loss_terms) if self.module.terms else {}
        if model.training and (router := router_loss(model, output, targets)) is not None:
            loss, terms["router"] = loss + router, router
        return {"loss": loss, "loss_terms": terms}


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
    shuffles = True  #: whether a file's rows need it

    def __init__(self, *, recipe: Recipe, periodic: Questions, interrupts: Interrupts, **kwargs: Any) -> None:
        loss = build_batch_loss(kwargs["processing_class"], recipe.method, kwargs["args"].label_smoothing_factor)
        super().__init__(eval_dataset=periodic.rows or None, callbacks=list(getattr(loss, "callbacks", ())), **kwargs)
        self._batch_loss = loss
        self.model_accepts_loss_kwargs = True  # so that Trainer counts a step's labels, whatever the backbone takes
        self.remove_callback(ProgressCallback)
        self.remove_callback(PrinterCallback)
        self.terms = Terms(scaled_gradients=self.accelerator.scaler is not None)
        self.add_callback(self.terms)
        self._periodic, self._muon, self._interrupts = periodic, recipe.training.muon, interrupts
        self._whole = WholeCopy(self.model) if self.is_fsdp_enabled else None
        self._compiled = CompiledBlocks(self.model).active if compiles_blocks(recipe) else nullcontext
        shuffle = self.shuffles and recipe.data.file is not None and self.args.train_sampling_strategy == "random"
        self._batches = Batches(len(self.train_dataset), self.args, shuffle=shuffle, epoch=self._epoch)
        self._epoch_steps = math.ceil(len(self._batches) / self.args.gradient_accumulation_steps)
        self._first_step = self._saved_step = 0
        # Trainer would rotate before the other processes have written their parts.
        self._keep, self.args.save_total_limit = self.args.save_total_limit, None
        for name in ("logging_steps", "eval_steps", "save_steps"):  # as a checkpoint has them, or resuming warns
            if 0 < (share := getattr(self.args, name) or 0) < 1:
                setattr(self.args, name, math.ceil(self.last_step * share))
        self._schedule = _Schedule(recipe.warmup_steps)
        self.add_callback(self._schedule)

    @property
    def last_step(self) -> int:
        steps: int = self.args.max_steps
        return steps if steps > 0 else math.ceil(self.args.num_train_epochs * self._epoch_steps)

    def train_from(self, checkpoint: checkpoints.Checkpoint | None) -> PreTrainedModel:
        """Train to the last step, and return the whole model."""
        self._first_step = self._saved_step = 0 if checkpoint is None else checkpoint.step
        if not processes.is_main():
            torch.manual_seed(self.args.seed + processes.rank())  # its own dropout
        with self._schedule.stack:
            self.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint.path))
        check_finite(self.model.parameters(), "the weights", self.state.global_step)
        return self.model if self._whole is None else self._whole.update(self.model).to(self.args.device)

    @torch.no_grad()
    def check_outputs(self, model: PreTrainedModel, step: int) -> None:
        """Finite weights can still be so large that the logits overflow, and after the last step no loss shows it."""
        rows = self._periodic.rows[:1] or [self.train_dataset[0]]
        batch = {name: each.to(self.args.device) for name, each in self.data_collator(rows).items()}
        with self.accelerator.autocast():
            check_finite([self._batch_loss(model, model, batch, None)["loss"]], "the model's outputs", step)

    def _load_best_model(self) -> None:
        """Left to the caller: `Trainer` skips in silence the weights that a checkpoint stores under other names."""

    def rotate(self, best: str | Path | None) -> None:
        processes.on_main(lambda: checkpoints.rotate(Path(self.args.output_dir), self._keep, best))

    def create_optimizer(self, *args: Any, **kwargs: Any) -> torch.optim.Optimizer:
        if self._muon is not None and self.optimizer is None:
            self.optimizer = muon_optimizer(self.model, self._muon, self.args)
        return super().create_optimizer(*args, **kwargs)

    def get_train_dataloader(self) -> DataLoader[Any]:
        options = loader_options(self.args)
        return DataLoader(self.train_dataset, batch_sampler=self._batches, collate_fn=self.data_collator, **options)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Between two steps, where the last one is logged, evaluated and saved as in an unbroken run."""
        if number := self._interrupts.agreed():
            if self.args.save_only_model:  # this checkpoint must be one to go on from
                self.args.save_only_model, self._saved_step = False, self._first_step
            self._save_checkpoint(self.model_wrapped, None)
            step = self.state.global_step
            what = f"Stopped at step {step}, which is saved." if step else "Stopped before the first step."
            raise self._interrupts.stopped(what, number)
        with processes.together():
            batches = list(islice(epoch_iterator, num_batches))
        return super().get_batch_samples(iter(batches), num_batches, device)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        with self._compiled():  # also in the backward pass, where gradient checkpointing runs the blocks again
            return super().training_step(*args, **kwargs)

    def compute_loss(self, model: Any, inputs: dict[str, Any], num_items_in_batch: Any = None) -> torch.Tensor:
        output = self._batch_loss(self.model, model, inputs, num_items_in_batch)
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

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """In place of `Trainer`'s loop, whose mean of the batches' means depends on the number of processes."""
        if hasattr(self.optimizer, "eval"):  # a schedule-free one
            self.optimizer.eval()  # type: ignore[union-attr]
        with self._whole_model() as model, self.accelerator.autocast():
            measured = self.measure(model.eval(), self.args.per_device_eval_batch_size)
        metrics = {f"eval_{name}": value for name, value in measured.items()}
        return EvalLoopOutput(predictions=None, label_ids=None, metrics=metrics, num_samples=len(self._periodic.rows))

    def measure(self, model: PreTrainedModel, batch_size: int) -> dict[str, float]:
        """The periodic scores."""
        loss = self._loss_per_token(model, batch_size)
        results = answer(
            model, self.processing_class, self._periodic, batch_size=batch_size, progress=False, sharded=True
        )
        return {"loss": loss, **{name: results[name] for name in (*METRICS, *NUMERIC) if name in results}}

    def add_to_checkpoint(self, path: Path) -> None:
        """For a subclass. The main process calls it before the checkpoint counts as whole."""

    def _whole_model(self) -> AbstractContextManager[PreTrainedModel]:
        return nullcontext(self.model) if self._whole is None else self._whole.on_device(self.model, self.args.device)

    @torch.no_grad()
    def _loss_per_token(self, model: PreTrainedModel, size: int) -> float:
        rows, total = self._periodic.rows, 0.0
        with processes.together():
            for start in range(0, len(rows), size)[processes.rank() :: processes.count()]:
                batch = rows[start : start + size]
                inputs = {name: tensor.to(self.args.device) for name, tensor in self.data_collator(batch).items()}
                total += float(self._batch_loss(model, model, inputs, torch.tensor(1))["loss"])
        return sum(processes.gather(total)) / sum(row.label_count for row in rows)

    def _epoch(self) -> int:
        return int(self.state.global_step // self._epoch_steps)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, folder = self.state.global_step, Path(self.args.output_dir)
        if step == self._saved_step:  # saving again would spoil a whole checkpoint for a while
            return
        check_finite(self.model.parameters(), "the weights", step)
        with checkpoints.saving(folder, step):
            super()._save_checkpoint(model, trial)
            if processes.is_main():
                self.add_to_checkpoint(folder / f"checkpoint-{step}")
        self._saved_step = step
        self.rotate(self.state.best_model_checkpoint)
