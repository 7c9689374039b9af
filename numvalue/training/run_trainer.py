"""The trainer of a run: with checkpoints, and with safe stops. And `Job`, what it needs to know of a kind of data."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from transformers import PreTrainedModel

from numvalue import processes
from numvalue.training import checkpoints
from numvalue.training.interrupts import Interrupts
from numvalue.training.logs import check_finite
from numvalue.training.models import Pair
from numvalue.training.recipe import Recipe
from numvalue.training.trainer import RecipeTrainer, Task


class Job(Protocol):
    """It refuses bad data when it is made, and in `task`. Both come before the run writes anything."""

    recipe: Recipe
    periodic: list[Any]  #: what is scored during training
    sample: list[Any]  #: a small batch of rows. `task` sets it

    def build_model(self) -> Pair: ...

    def task(self, model: Any, tokenizer: Any, arguments: Any) -> Task: ...

    def measure(self, model: Any, tokenizer: Any, batch_size: int) -> dict[str, Any]:
        """Any model's results on the test set."""

    def score(
        self, model: Any, tokenizer: Any, batch_size: int, folder: Path, reached: Iterable[int]
    ) -> dict[str, Any] | None:
        """Score the test set, if there is one, and save what goes with the results. The run saves those.

        `reached` are the indices of the task's rows that the model has trained on.
        """

    def save_place(self, checkpoint: Path, step: int) -> None:
        """Note how far the data has been read, unless the step tells that. Only the main process calls it."""
        return None

    def load_place(self, checkpoint: Path) -> None:
        """Go back to there."""
        return None


class RunTrainer(RecipeTrainer):
    def __init__(self, model: Any, tokenizer: Any, arguments: Any, job: Job, interrupts: Interrupts) -> None:
        super().__init__(model, tokenizer, arguments, job.recipe, job.task(model, tokenizer, arguments))
        self._job, self._interrupts = job, interrupts
        self._first_step = self._saved_step = 0
        # Trainer would rotate before the other processes have written their parts. And in loading the best model it
        # would skip, in silence, the weights that a checkpoint stores under other names. So the caller loads it.
        self._keep, self.args.save_total_limit = self.args.save_total_limit, None
        self.ends_with_best, self.args.load_best_model_at_end = self.args.load_best_model_at_end, False

    def fit_from(self, checkpoint: checkpoints.Checkpoint | None) -> PreTrainedModel:
        if checkpoint is not None:
            self._first_step = self._saved_step = checkpoint.step
            self._job.load_place(checkpoint.path)
        return self.fit(checkpoint.path if checkpoint else None)

    @torch.no_grad()
    def check_outputs(self, model: PreTrainedModel, step: int) -> None:
        """Finite weights can still be so large that the logits overflow, and after the last step no loss shows it."""
        batch = {name: each.to(self.args.device) for name, each in self.task.collate(self._job.sample).items()}
        with self.accelerator.autocast():
            check_finite([self.task.loss(model, model, batch, None)["loss"]], "the model's outputs", step)

    def rotate(self, best: str | Path | None) -> None:
        processes.on_main(lambda: checkpoints.rotate(Path(self.args.output_dir), self._keep, best))

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device) -> Any:
        """Between two steps, where the last one is logged, evaluated and saved as in an unbroken run."""
        if number := self._interrupts.agreed():
            if self.args.save_only_model:  # this checkpoint must be one to go on from
                self.args.save_only_model, self._saved_step = False, self._first_step
            self._save_checkpoint(self.model_wrapped, None)
            step = self.state.global_step
            what = f"Stopped at step {step}, which is saved." if step else "Stopped before the first step."
            raise self._interrupts.stopped(what, number)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        step, folder = self.state.global_step, Path(self.args.output_dir)
        if step == self._saved_step:  # saving again would spoil a whole checkpoint for a while
            return
        check_finite(self.model.parameters(), "the weights", step)
        with checkpoints.saving(folder, step):
            super()._save_checkpoint(model, trial)
            if processes.is_main():
                self._job.save_place(folder / f"checkpoint-{step}", step)
        self._saved_step = step
        self.rotate(self.state.best_model_checkpoint)
