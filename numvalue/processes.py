"""What the processes of one launch say to each other. In a single process, each function does the obvious.

The messages travel in a gloo group of their own, so they wait for no device and never cross DDP's or FSDP's.
"""

import atexit
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState

from numvalue.errors import NumValueError, explaining

T = TypeVar("T")

_PATIENCE = timedelta(seconds=60)  # for the others, once this process has failed
_group: Any = None


def count() -> int:
    return dist.get_world_size() if _initialized() else int(os.environ.get("WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if _initialized() else int(os.environ.get("RANK", "0")) if count() > 1 else 0


def is_main() -> bool:
    return rank() == 0


def accelerator() -> torch.device | None:
    """This process's accelerator, if there is one that the launch can use."""
    found = torch.accelerator.current_accelerator(check_available=True)
    if found is None or count() == 1:
        return found
    if found.type == "mps":
        return None
    return torch.device(found.type, int(os.environ.get("LOCAL_RANK", "0")) % torch.accelerator.device_count())


def join(*, cpu: bool = False, backend: str | None = None, seconds: int = 1800) -> None:
    """Connect to the other processes, if there are any. `seconds` is the longest wait for them."""
    global _group
    if count() == 1 or _group is not None:
        return
    timeout = timedelta(seconds=seconds)
    if not _initialized():
        remedy = "Start them with torchrun or accelerate launch."
        with explaining(f"Cannot connect the {count()} processes:", remedy, ValueError):
            PartialState(cpu=cpu or accelerator() is None, backend=backend, timeout=timeout)
        atexit.register(_leave)
    _group = dist.new_group(backend="gloo", timeout=timeout)


def gather(value: T) -> list[T]:
    """Each process's value, by rank."""
    if count() == 1:
        return [value]
    join()
    values: list[Any] = [None] * count()
    dist.all_gather_object(values, value, group=_group)
    return values


@contextmanager
def together() -> Iterator[None]:
    """Wait for all at the block's end. A user's mistake in any process is raised in each."""
    mistake: Exception | None = None
    try:
        yield
    except (NumValueError, OSError) as error:
        mistake = error
    if first := next(filter(None, gather(mistake)), None):
        raise mistake or first


def on_main(work: Callable[[], T]) -> T:
    """Do `work` in the main process alone. Each process gets its result, or its mistake."""
    with together():
        result: Any = work() if is_main() else None
    return gather(result)[0]


def say_once(say: Callable[[], None]) -> None:
    """A launch's last words. None leaves before they are out, since the launcher would then kill the others.

    A process that the others do not follow here speaks for itself.
    """
    everyone = _meet()
    if is_main() or not everyone:
        say()
    if everyone:
        _meet()


def _leave() -> None:
    """Close the connections. Left to the interpreter's own end, that can abort the process."""
    global _group
    _group = None
    if _initialized():
        dist.destroy_process_group()


def _meet() -> bool:
    if count() == 1:
        return True
    with suppress(RuntimeError, ValueError):
        join(cpu=True, seconds=_PATIENCE.seconds)
        dist.monitored_barrier(_group, _PATIENCE)
        return True
    return False


def _initialized() -> bool:
    return dist.is_available() and dist.is_initialized()
