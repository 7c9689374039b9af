"""Which rows each process trains on."""

import signal
from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import TrainingArguments

from numvalue.errors import NumValueError


class Batches:
    """This process's share of each batch, as row indices.

    The batches are those of one process with the batch size of all together. So an epoch's last one is not
    filled up with repeated rows, as accelerate would do, and a share of it may be empty. The order depends
    only on the seed and on `epoch()`.
    """

    def __init__(self, rows: int, arguments: TrainingArguments, *, shuffle: bool, epoch: Callable[[], int]) -> None:
        self._rows, self._shuffle, self._epoch = rows, shuffle, epoch
        self._seed, self._size = data_seed(arguments), global_batch_size(arguments)
        self._share = slice(arguments.process_index, None, arguments.world_size)
        self._end = rows - rows % self._size if arguments.dataloader_drop_last else rows
        if not self._end:
            raise NumValueError(f"dataloader_drop_last would drop all {rows} rows. Use a smaller batch.")

    def __len__(self) -> int:
        return len(range(0, self._end, self._size))

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch())
        order = torch.randperm(self._rows, generator=generator).tolist() if self._shuffle else range(self._rows)
        for start in range(0, self._end, self._size):
            yield list(order[start : start + self._size][self._share])


def data_seed(arguments: TrainingArguments) -> int:
    return int(arguments.seed if arguments.data_seed is None else arguments.data_seed)


def global_batch_size(arguments: TrainingArguments) -> int:
    return int(arguments.train_batch_size * arguments.world_size)


def loader_options(arguments: TrainingArguments) -> dict[str, Any]:
    if not arguments.dataloader_in_order:
        raise ValueError("with dataloader_in_order off, a run could not be resumed. Remove it.")
    names = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")
    return {
        **{name: getattr(arguments, f"dataloader_{name}") for name in names},
        "generator": torch.Generator(),  # or else starting a loader would shift the dropout of later steps
        "worker_init_fn": _ignore_ctrl_c,
    }


def _ignore_ctrl_c(worker: int) -> None:
    """A terminal sends it to the workers too, but the run still needs them for its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
