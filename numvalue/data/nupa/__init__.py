"""The NUPA benchmark (Yang et al., "Number Cookbook", ICLR 2025, arXiv:2411.03766)."""

from numvalue.data.nupa.generator import generate, hard_cases, stream
from numvalue.data.nupa.official import write
from numvalue.data.nupa.tasks import TASK_NAMES

__all__ = ["TASK_NAMES", "generate", "hard_cases", "stream", "write"]
