"""What a run shows on standard error, and its log file."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from numvalue.console import progress_bar, stderr
from numvalue.folders import writing

LOG_FILE = "log.jsonl"
_SHOWN = ("loss", "fallback_count", "eval_loss", "eval_exact_match", "eval_digit_match")


def logged(folder: Path) -> list[dict[str, Any]]:
    """The log's entries, up to the first that is cut short."""
    entries = []
    with suppress(FileNotFoundError, ValueError), (folder / LOG_FILE).open(encoding="utf-8") as file:
        for line in file:
            entries.append(json.loads(line))
    return entries


def write_log(folder: Path, entries: list[dict[str, Any]]) -> None:
    with writing(folder / LOG_FILE) as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)


class Reporter(TrainerCallback):
    """Takes the place of `Trainer`'s own progress bar, which prints its logs to standard output."""

    def __init__(self, folder: Path, *, show_bar: bool) -> None:
        self.bar = progress_bar(show=show_bar)
        self._path = folder / LOG_FILE

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A resumed run forgets what it logged after its checkpoint, as the trainer does.
        write_log(self._path.parent, state.log_history)
        self._task = self.bar.add_task("Training", total=state.max_steps, completed=state.global_step)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update(self._task, completed=state.global_step)

    def on_log(self, args: Any, state: Any, control: Any, logs: dict[str, Any], **kwargs: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(state.log_history[-1]) + "\n")
        shown = [
            f"{name} {value:.3f}" if isinstance(value, float) else f"{name} {value}"
            for name, value in logs.items()
            if name.startswith(_SHOWN)
        ]
        if shown:
            stderr.print(f"step {state.global_step:>{len(str(state.max_steps))}}/{state.max_steps}  {'  '.join(shown)}")
