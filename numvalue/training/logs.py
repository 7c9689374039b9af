"""A run's log: the loss terms of all processes, the progress on standard error, and the log file."""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import TrainerCallback

from numvalue import processes
from numvalue.console import progress_bar, stderr
from numvalue.errors import NumValueError
from numvalue.folders import writing
from numvalue.training.fsdp import own_shard

_FALLBACKS, _GRADIENTS = "fallback_count", "gradients"
LOG_FILE = "log.jsonl"
_SHOWN = ("loss", "fallback_count", "eval_loss", "eval_exact_match", "eval_digit_match", "eval_bits_per_byte")


class Terms(TrainerCallback):
    """Stops a run before an optimizer step that would spoil its weights. It waits for the device once a step."""

    def __init__(self, *, scaled_gradients: bool) -> None:
        self._scaled_gradients = scaled_gradients  # by fp16's loss scaling, which expects overflows and skips them
        self._step: dict[str, Any] = defaultdict(float)  # sums on the device
        self._totals: dict[str, float] = defaultdict(float)  # since the last log
        self._steps = 0

    def add(self, values: Mapping[str, Tensor]) -> None:
        """A micro-batch's values by their names in the log. Their sum over all processes is logged."""
        for name, value in values.items():
            self._step[name] += value.detach().float().sum()

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, model: nn.Module, **kwargs: Any) -> None:
        if not self._scaled_gradients:
            gradients = [own_shard(weight.grad) for weight in model.parameters() if weight.grad is not None]
            self._step[_GRADIENTS] = nn.utils.get_total_norm(gradients)
        own = torch.stack([value.to(args.device, torch.float32) for value in self._step.values()]).tolist()
        sums: dict[str, float] = defaultdict(float)
        for values in processes.gather(dict(zip(self._step, own, strict=True))):
            for name, value in values.items():
                sums[name] += value
        self._step.clear()
        if broken := [name for name, value in sums.items() if not math.isfinite(value)]:
            terms = [name for name in broken if name.startswith("loss_")]
            _diverged(state.global_step + 1, ", ".join(terms) or ("the loss" if "loss" in broken else "the gradients"))
        for name, value in sums.items():
            if name not in ("loss", _GRADIENTS):  # Trainer logs these itself
                self._totals[name] += value
        self._steps += 1

    def take(self) -> dict[str, float]:
        """Each term's mean over the steps since the last call, and the count of fallbacks if there were any."""
        fallbacks = int(self._totals.pop(_FALLBACKS, 0))
        means = {name: total / self._steps for name, total in self._totals.items()}
        self._totals.clear()
        self._steps = 0
        return {**means, _FALLBACKS: fallbacks} if fallbacks else means


def check_finite(tensors: Iterable[Tensor], what: str, step: int) -> None:
    """A step with finite gradients can still overflow. Every process must call this."""
    if not all(processes.gather(all(bool(own_shard(each.detach()).isfinite().all()) for each in tensors))):
        _diverged(step, what)


def _diverged(step: int, what: str) -> NoReturn:
    raise NumValueError(
        f"Training diverged at step {step}. Not finite: {what}. No final model was saved. "
        "Start again with a lower learning rate."
    )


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
