"""Packed rows: several documents in one row, each with `position_ids` that start again."""

import inspect
from contextlib import nullcontext
from typing import Any, NamedTuple
from unittest.mock import patch
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import to_host, upload
from numvalue.errors import NumValueError
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, probing, run_backbone
from numvalue.modeling.configuration import drops_digits
from numvalue.modeling.workarounds import CACHE, eager

_VARLEN = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_CHUNK = "attention_chunk_size"
_KEEPS_APART: WeakKeyDictionary[Any, bool] = WeakKeyDictionary()  # by backbone


class Packed(NamedTuple):
    document_starts: np.ndarray  #: (B, T) bool, set where a document begins. Each token of padding counts as one
    positions: Tensor  #: (B, T). The backbone gets these and no mask, which is how transformers knows of packing
    arguments: dict[str, Any]  #: the backbone's other arguments


@eager
def read(model: Any, ids: Tensor, mask: Any, positions: Tensor | None, arguments: dict[str, Any]) -> Packed | None:
    """None unless the positions of a row start again. A model that could not keep the documents apart is refused."""
    if positions is None and any(arguments.get(name) is not None for name in _VARLEN):
        raise NumValueError("In packed rows, position_ids tell where each document begins. Pass those too.")
    if positions is None or positions.ndim != 2 or positions.shape[1] != ids.shape[1]:
        return None
    counts, real = to_host([positions.expand_as(ids), None if mask is None else mask[:, -ids.shape[1] :]])
    again = np.diff(counts) < 0
    again = again | (counts[:, 1:] == 0) if real is None else again & (real[:, 1:] * real[:, :-1] != 0)
    if not again.any():
        return None
    if arguments.get(CACHE) is not None or arguments["use_cache"]:
        raise NumValueError("A cache cannot hold packed rows, whose position_ids start again. Pass use_cache=False.")
    if reason := obstacle(model, ids.shape[1]):
        raise NumValueError(f"This model cannot take packed rows: {reason}. Pad the rows instead.")
    counts = counts if real is None else counts * (real != 0)
    document_starts = np.diff(counts, prepend=counts[:, :1]) != 1
    others = {name: value for name, value in arguments.items() if name not in _VARLEN} | {"use_cache": False}
    if "flash" in str(model.config.get_text_config()._attn_implementation):  # it takes no mask, but the bounds
        bounds = np.append(np.flatnonzero(document_starts), document_starts.size)
        others |= dict.fromkeys(_VARLEN[:2], upload(bounds, ids.device, np.int32))
        others |= dict.fromkeys(_VARLEN[2:4], int(np.diff(bounds).max()))
    return Packed(document_starts, upload(counts, ids.device), others)


def obstacle(model: Any, width: int = 0) -> str:
    """Why a document in a packed row of that `width` would not be read as it is alone. Empty if it would.

    The first call runs the backbone, so a trainer makes it before FSDP shards the weights.
    """
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if drops_digits(model.config):
        return "given_digits=False shortens its rows"
    if (options := getattr(model.config, "place_attention", None)) and not options["bias"]:
        return "place attention keeps documents apart by its bias, which is off"
    config = model.config.get_text_config()
    if options and getattr(config, _CHUNK, None):  # it passes a mask, so the backbone sees no documents
        return "under place attention, the backbone's chunks of attention would not start again with each document"
    if getattr(config, "attn_temperature_tuning", False) and width >= config.floor_scale:
        return f"from {config.floor_scale} tokens on, the backbone scales attention by a token's column in its row"
    backbone = model.backbone if hasattr(model, "spellings") else model
    if backbone not in _KEEPS_APART:
        _KEEPS_APART[backbone] = _keeps_apart(backbone)
    return "" if _KEEPS_APART[backbone] else f"{type(backbone).__name__} does not keep packed documents apart"


def _keeps_apart(backbone: Any) -> bool:
    """Found by trying. No gradient may lead from a second document to the first, and that is exact in any dtype."""
    if "position_ids" not in inspect.signature(backbone.forward).parameters:
        return False
    config = backbone.config.get_text_config()  # chunks must start again with a document, which small ones show
    small = patch.object(config, _CHUNK, 2) if getattr(config, _CHUNK, None) else nullcontext()
    with torch.inference_mode(False), torch.enable_grad(), probing(backbone, plainly=True), small:
        embedding = backbone.get_input_embeddings()
        ids = torch.arange(2, 8, device=embedding.weight.device)[None]
        added = torch.zeros_like(embedding(ids)).requires_grad_()
        alone, counted = (
            run_backbone(backbone, Request(BackboneInputs(ids, None, each))).states for each in (None, ids - 2)
        )
        states = run_backbone(backbone, Request(BackboneInputs(ids, None, (ids - 2) % 3, added))).states
        second = run_backbone(backbone, Request(BackboneInputs(ids[:, 3:]))).states
        (gradient,) = torch.autograd.grad(states[:, 3:].float().sin().sum(), added)
    same = (states[:, 3:] - second).float().norm() <= 0.1 * second.float().norm()
    return bool(same) and torch.allclose(alone, counted, atol=1e-3) and not gradient[:, :3].any()
