"""Settings that make CPU training faster. They hold for the whole process, so a library must not make them."""

import ctypes
import os
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of glibc's malloc.h


def tune_process() -> None:
    """Call this before torch's first parallel work: its threads take their float mode from the one that starts them."""
    # Sharp attention gives weights below 1e-38, and arithmetic on those is several times slower.
    torch.set_flush_denormal(True)
    chosen = "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith(("MALLOC_MMAP_", "MALLOC_TRIM_")) for name in os.environ
    )
    if platform.libc_ver()[0] == "glibc" and not chosen:
        # By default a step's freed tensors go back to the system, and the next step faults them in page by page.
        libc = ctypes.CDLL(None)
        if libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20):  # the most it allows. Larger blocks still go back when freed
            libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
