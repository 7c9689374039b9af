"""One process of the `launch` fixture, and the accidents that a test can arrange for it."""

import multiprocessing
import os
import re
import signal
import sys
from pathlib import Path

import torch

from numvalue.cli import main
from numvalue.eval import runner
from numvalue.training import data, record
from numvalue.training.trainer import RecipeTrainer


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before(pattern, times=1):
    """SIGKILL at a change of the file system, written like `os.rename run/a run/b` or `open run/a`."""
    seen = []

    def watch(event, details):
        writes = event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR)
        if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
            seen.extend(re.findall(pattern, " ".join([event, *map(str, details[:2])]))[:1])
            if len(seen) == times:
                die()

    sys.addaudithook(watch)


def kill_while_saving(ending):
    """SIGKILL with half of that pickle written."""
    save = torch.save

    def save_half(content, path):
        save(content, path)
        if str(path).endswith(ending):
            os.truncate(path, Path(path).stat().st_size // 2)
            die()

    torch.save = save_half


def signal_during(step, *numbers):
    """Send this process signals in the middle of a step."""
    training_step, pending = RecipeTrainer.training_step, list(numbers)

    def signalled(self, *args, **kwargs):
        while self.state.global_step + 1 == step and pending:
            signal.raise_signal(pending.pop(0))
        return training_step(self, *args, **kwargs)

    RecipeTrainer.training_step = signalled


def spoil(step, name):
    """Make the weight with this name NaN before a step."""
    training_step = RecipeTrainer.training_step

    def spoiled(self, *args, **kwargs):
        if self.state.global_step + 1 == step:
            self.model.get_parameter(name).data.fill_(torch.nan)
        return training_step(self, *args, **kwargs)

    RecipeTrainer.training_step = spoiled


def shard_on_the_cpu():
    """Stand in for GPUs: torch can shard on the CPU, but accelerate turns FSDP on only for accelerators."""
    from accelerate import DistributedType, PartialState
    from accelerate.state import AcceleratorState

    from numvalue.training import fsdp

    start = AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp
    fsdp._can_shard = lambda arguments: True


folder, environment, log, before, arguments = globals()["JOB"]
os.chdir(folder)
os.environ.update(environment)
for descriptor, suffix in ((1, ".out"), (2, ".err")):
    os.dup2(os.open(log.with_suffix(suffix), os.O_WRONLY | os.O_CREAT), descriptor)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
multiprocessing.set_start_method("fork", force=True)  # for data workers
torch.set_num_threads(1)
rank = int(environment.get("RANK", 0))
record.write_plot, data._VOCABULARY_SAMPLE, runner._WORKING_ROOM = lambda *_: None, 200, 0  # as cheap_runs does
exec(before)
main(arguments)
