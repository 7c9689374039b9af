"""Where a resumed run goes on."""

from pathlib import Path
from typing import NamedTuple

from transformers import TrainingArguments

from numvalue.errors import NumValueError
from numvalue.pretrained import has_model
from numvalue.training import checkpoints, record
from numvalue.training.progress import logged
from numvalue.training.recipe import Recipe


class Start(NamedTuple):
    step: int = 0
    weights: Path | None = None  #: the folder of the model at that step
    checkpoint: checkpoints.Checkpoint | None = None

    def check(self, folder: Path, last_step: int) -> None:
        if self.weights == folder and self.step != last_step:
            raise NumValueError(
                f"{folder} holds a finished model, but no checkpoint to go on from. "
                "To train it further, name it as the backbone of a new run."
            )
        if self.step > last_step:
            raise NumValueError(f"{folder} has reached step {self.step} already. Make --max-steps at least that.")

    def best(self, folder: Path) -> Path | None:
        """The checkpoint that `load_best_model_at_end` loads."""
        best = self.checkpoint and self.checkpoint.state().get("best_model_checkpoint")
        return folder / Path(best).name if best else None


def find_start(folder: Path, recipe: Recipe, arguments: TrainingArguments) -> Start:
    record.check_same_run(folder, recipe)
    checkpoint = checkpoints.last_whole(folder)
    if checkpoint is None:
        if not has_model(folder):
            return Start()
        return Start(max((entry["step"] for entry in logged(folder)), default=0), folder)  # only scoring is left
    if arguments.save_only_model and not (checkpoint.path / "scheduler.pt").exists():
        raise NumValueError(
            f"{folder} was saved with save_only_model, so its optimizer cannot go on. "
            f"Name {checkpoint.path} as the backbone of a new run."
        )
    checkpoints.check_intact(checkpoint)
    return Start(checkpoint.step, checkpoint.path, checkpoint)
