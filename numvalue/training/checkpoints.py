"""Checkpoints that a kill cannot spoil.

A checkpoint carries a mark until every process has written its part, and older ones are deleted only then.
"""

import json
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from numvalue.errors import NumValueError
from numvalue.eval import processes
from numvalue.folders import PARTIAL, partial_path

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


def last_whole(folder: Path) -> Checkpoint | None:
    return next((each for each in reversed(_checkpoints(folder)) if each.is_whole()), None)


def check_intact(checkpoint: Checkpoint) -> None:
    """Refuse a checkpoint that was damaged after its save. `Trainer` would pass over a missing file in silence."""
    path, count, state = checkpoint.path, processes.count(), checkpoint.state()
    names = ["optimizer.bin" if (path / "optimizer.bin").exists() else "optimizer.pt", "scheduler.pt"]  # FSDP's: .bin
    names += ["rng_state.pth"] if count == 1 else [f"rng_state_{rank}.pth" for rank in range(count)]
    names += [name for name in ("scaler.pt", "pytorch_model_fsdp.bin") if (path / name).exists()]
    damaged = [name for name in names if not _readable(path / name)]
    needed = {"global_step", "log_history", "train_batch_size", "stateful_callbacks"}
    if not (isinstance(state, dict) and needed <= set(state) and state["global_step"] == checkpoint.step):
        damaged.append(_STATE_FILE)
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
    with processes.together():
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


def _checkpoints(folder: Path) -> list[Checkpoint]:
    steps = ((path.name.removeprefix("checkpoint-"), path) for path in folder.glob("checkpoint-*/"))
    return sorted(Checkpoint(int(step), path) for step, path in steps if step.isdecimal())


def _delete(path: Path) -> None:
    shutil.rmtree(path.rename(partial_path(path)))


def _readable(path: Path) -> bool:
    """`torch.save` writes a zip file, with a checksum for each part."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile):
        return False
