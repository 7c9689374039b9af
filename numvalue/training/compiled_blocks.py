"""`torch_compile` on a CPU: one graph that all the backbone's blocks share.

A small model spends more time between its matrix products than in them, and compiling fuses that work. Compiling the
whole model, as `Trainer` would, takes several times as long.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import Cache
from transformers.modeling_layers import GradientCheckpointingLayer

logger = logging.getLogger(__name__)


class CompiledBlocks:
    """The blocks are compiled only while `active`, so evaluation and saving meet the model as it was."""

    def __init__(self, model: nn.Module) -> None:
        blocks = (each for each in model.modules() if isinstance(each, GradientCheckpointingLayer))
        self._forwards = {
            block: partial(self._run, block.forward, torch.compile(block.forward, dynamic=True))
            for block in blocks
            if "forward" not in vars(block)  # else another library has wrapped it
        }
        self._failed = False
        self._told: set[str] = set()
        if not self._forwards:
            self._tell("the backbone has no blocks that can be compiled one by one")

    @contextmanager
    def active(self) -> Iterator[None]:
        for block, forward in self._forwards.items():
            vars(block)["forward"] = forward
        try:
            yield
        finally:
            for block in self._forwards:
                del block.forward

    def _run(self, plain: Callable[..., Any], compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if any(isinstance(each, Cache) for each in (*args, *kwargs.values())):  # it would need a graph for each block
            self._tell("the two passes share a cache")
        elif not self._failed:
            try:
                return compiled(*args, **kwargs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                self._failed = True
                cause = str(error.inner_exception).partition("\n")[0]
                self._tell(f"compiling needs a C++ compiler, and failed here ({cause})")
        return plain(*args, **kwargs)

    def _tell(self, reason: str) -> None:
        if reason not in self._told:
            self._told.add(reason)
            logger.warning("Training goes on without torch_compile: %s.", reason)
