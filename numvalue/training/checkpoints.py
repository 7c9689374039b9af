"""Checkpoints that a kill cannot spoil, and where a resumed run starts.

A checkpoint carries a mark until every process has written its part, and older ones are deleted only then.
"""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from transformers import TrainingArguments

from numvalue import processes
from numvalue.errors import NumValueError
from numvalue.folders import PARTIAL, partial_path
from numvalue.pretrained import has_model
from numvalue.training import record
from numvalue.training.logs import logged
from numvalue.training.recipe import Recipe

_STATE_FILE, _MARK = "trainer_state.json", "unfinished"


class Checkpoint(NamedTuple):
    step: int
    path: Path

    def state(self) -> Any:
        return json.loads((self.path / _STATE_FILE).read_text(encoding="utf-8"))

    def is_whole(self) -> bool:
        """Whether its save came to an end."""
        try:
            self.state()
        except (FileNotFoundError, ValueError):
            return False
        return not (self.path / _MARK).exists()


def check_intact(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that was damaged after its save. `Trainer` would pass over a missing file in silence."""
    path, count, state = checkpoint.path, processes.count(), checkpoint.state()
    names = ["optimizer.bin" if (path / "optimizer.bin").exists() else "optimizer.pt", "scheduler.pt"]  # FSDP's: .bin
    names += ["rng_state.pth"] if count == 1 else [f"rng_state_{rank}.pth" for rank in range(count)]
    names += [name for name in ("scaler.pt", "pytorch_model_fsdp.bin") if (path / name).exists()]
    names += sorted(each.name for each in path.iterdir() if each.suffix in (".safetensors", ".json"))
    damaged = [name for name in names if not _readable(path / name)]
    needed = {"global_step", "log_history", "train_batch_size", "stateful_callbacks"}
    if not (isinstance(state, dict) and needed <= set(state) and state["global_step"] == checkpoint.step):
        damaged.append(_STATE_FILE)
    if not has_model(path) or not any(name.endswith(".safetensors") for name in names):
        damaged.append("model.safetensors" if has_model(path) else "config.json")
    if damaged:
        raise NumValueError(
            f"{path / damaged[0]} is missing or damaged. Restore it, or delete {path} to go on from the "
            "checkpoint before it."
        )


@contextmanager
def saving(folder: Path, step: int) -> Iterator[None]:
    """Around `Trainer`'s save, in every process."""
    mark = folder / f"checkpoint-{step}" / _MARK

    def begin() -> None:
        mark.parent.mkdir(exist_ok=True)
        mark.touch()

    processes.on_main(begin)
    with processes.together(), record.watching_disk(folder):
        yield
    processes.on_main(mark.unlink)


def rotate(folder: Path, keep: int | None, best: str | Path | None) -> None:
    """Keep the newest checkpoint and the best, and then the next newest up to `keep` in all."""
    if keep is None or keep < 1:
        return
    paths = [each.path for each in reversed(_checkpoints(folder))]
    kept = {*paths[:1], *(path for path in paths if best and path.name == Path(best).name)}
    for path in paths:
        if len(kept) < keep:
            kept.add(path)
        elif path not in kept:
            _delete(path)


def sweep(folder: Path) -> None:
    """Delete what a kill has left half written or half deleted."""
    for path in folder.glob(f"{PARTIAL}*"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()
    for each in _checkpoints(folder):
        if not each.is_whole():
            _delete(each.path)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("checkpoint-"))


def _checkpoints(folder: Path) -> list[Checkpoint]:
    steps = ((path.name.removeprefix("checkpoint-"), path) for path in folder.glob("checkpoint-*/"))
    return sorted(Checkpoint(int(step), path) for step, path in steps if step.isdecimal())


def _delete(path: Path) -> None:
    shutil.rmtree(path.rename(partial_path(path)))


def _readable(path: Path) -> bool:
    """`torch.save` writes a zip file, with a checksum for each part."""
    try:
        if path.suffix == ".json":
            return json.loads(path.read_bytes()) is not None
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                return True
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, SafetensorError):
        return False


class Start(NamedTuple):
    step: int = 0
    weights: Path | None = None  #: the folder of the model at that step
    checkpoint: Checkpoint | None = None

    def check(self, folder: Path, last_step: int) -> None:
        if self.weights == folder and self.step != last_step:
            raise NumValueError(
                f"{folder} holds a finished model, but no checkpoint to go on from. "
                "To train it further, name it as the backbone of a new run."
            )
        if self.step > last_step:
            raise NumValueError(f"{folder} has reached step {self.step} already. Make --max-steps at least that.")

    @property
    def planned_steps(self) -> int:
        """The length that the run had when the checkpoint was saved."""
        return int(self.checkpoint.state()["max_steps"]) if self.checkpoint else 0

    def best(self, folder: Path) -> Path | None:
        """The checkpoint that `load_best_model_at_end` loads."""
        best = self.checkpoint and self.checkpoint.state().get("best_model_checkpoint")
        return folder / Path(best).name if best else None


def find_start(folder: Path, recipe: Recipe, arguments: TrainingArguments) -> Start:
    record.check_same_run(folder, recipe)
    checkpoint = next((each for each in reversed(_checkpoints(folder)) if each.is_whole()), None)
    if checkpoint is None:
        if not has_model(folder):
            return Start()
        return Start(max((entry["step"] for entry in logged(folder)), default=0), folder)  # only scoring is left
    if arguments.save_only_model and not (checkpoint.path / "scheduler.pt").exists():
        raise NumValueError(
            f"{folder} was saved with save_only_model, so its optimizer cannot go on. "
            f"Name {checkpoint.path} as the backbone of a new run."
        )
    check_intact(checkpoint)
    return Start(checkpoint.step, checkpoint.path, checkpoint)
