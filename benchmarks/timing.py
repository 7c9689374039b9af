"""What the benchmarks share: interleaved timing, and peak memory."""

import os
import platform
import sys
import time
from itertools import accumulate

import torch
import transformers

# Without these, glibc returns large blocks to the system, and page faults swamp the ratios.
_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "4000000000"}


def prepare():
    """Start the script again with the allocator's settings, and say what it runs on."""
    if sys.platform == "linux" and any(name not in os.environ for name in _MALLOC):
        os.execve(sys.executable, sys.orig_argv, {**_MALLOC, **os.environ})
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # the profiler's chatter
    transformers.logging.disable_progress_bar()
    print(f"{describe()}\n")


def describe():
    versions = f"torch {torch.__version__}, transformers {transformers.__version__}"
    return f"{platform.machine()}, {torch.get_num_threads()} threads, {versions}"


def least_seconds(jobs, rounds):
    """For each of `jobs`, by name, the least time of `rounds`. They take turns, after one round to warm up."""
    times = {name: [] for name in jobs}
    for turn in range(rounds + 1):
        for name in list(jobs)[:: 1 if turn % 2 else -1]:
            _wait()
            start = time.perf_counter()
            jobs[name]()
            _wait()
            times[name].append(time.perf_counter() - start)
    return {name: min(each[1:]) for name, each in times.items()}


def peak_bytes(job, model):
    """The weights of `model`, and the most that `job` holds in tensors beside them."""
    model.zero_grad()
    weights = sum(weight.nbytes for weight in model.parameters())
    if model.device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        job()
        return weights + torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(profile_memory=True) as profile:
        job()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return weights + max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(f'{cell:.2f}' if isinstance(cell, float) else str(cell) for cell in cells)} |", flush=True)


def _wait():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
