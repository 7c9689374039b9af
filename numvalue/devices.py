"""Moving small tensors between the host and a device. Each read from a device waits until it has done all its work."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from numvalue.errors import NumValueError

_COPIES = WeakTensorKeyDictionary()


def to_host(tensors: Sequence[Tensor | None]) -> list[Any]:
    """Tensors of whole numbers as int64 arrays, in one read."""
    present = [each for each in tensors if each is not None]
    joined = torch.cat([each.flatten().to(present[0].device, torch.long) for each in present]).cpu().numpy()
    parts = iter(np.split(joined, np.cumsum([each.numel() for each in present])))
    return [None if each is None else next(parts).reshape(each.shape) for each in tensors]


def host_copy(buffer: Tensor) -> np.ndarray:
    """Of a buffer that seldom changes. It is read again only after it has."""
    version = (buffer.data_ptr(), -1 if buffer.is_inference() else buffer._version)
    if buffer not in _COPIES or _COPIES[buffer][0] != version:
        _COPIES[buffer] = version, buffer.detach().cpu().numpy()
    copy: np.ndarray = _COPIES[buffer][1]
    return copy


def refuse_mps(device: torch.device, what: str) -> None:
    if device.type == "mps":
        raise NumValueError(
            f"{what} needs float64, which Apple's MPS lacks. Use the CPU: training.use_cpu in a recipe."
        )


def upload(values: Any, device: torch.device, dtype: Any = None) -> Tensor:
    """An array or a list as a tensor, without waiting for CUDA. It has copied the source by the time it returns."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda")


def keep_loaded(part: nn.Module, *, recurse: bool = True) -> None:
    """Undo accelerate's offloading, under which a weight exists only during its own module's call."""
    for module in part.modules() if recurse else [part]:
        attached: Any = getattr(module, "_hf_hook", None)
        for hook in (each for each in getattr(attached, "hooks", [attached]) if getattr(each, "offload", False)):
            for name, weight in list(module.named_parameters(recurse=False)):
                value = hook.weights_map[name].to(hook.execution_device)
                setattr(module, name, nn.Parameter(value, weight.requires_grad))
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, (hook.weights_map[name] if buffer.is_meta else buffer).to(hook.execution_device))
            hook.offload = False
            # accelerate 1.12 knows a tied weight by its address. On disk that is 0, as it is for any other.
            (hook.tied_params_map or {}).pop(0, None)


def keep_first_loaded(model: nn.Module) -> None:
    """A model's `device`, where its inputs go, is that of its first weight. If that is offloaded, it is `meta`."""
    first = next(name for name, _ in model.named_parameters())
    keep_loaded(model.get_submodule(first.rpartition(".")[0]), recurse=False)
