"""Whether a backbone can take place attention."""

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, probing, run_backbone
from numvalue.modeling.place_attention import bias
from numvalue.modeling.place_attention.attention import attention_shape


class _TrialBias:
    """In the place of a `Bias`: it favours the first key by `size`, and notes the layers that ask for it."""

    def __init__(self, shape: tuple[int, int], size: float) -> None:
        self.shape, self.size, self.layers = shape, size, set[int]()

    def of_layer(self, layer: Tensor, states: Tensor) -> Tensor:
        if layer < self.shape[0]:
            self.layers.add(int(layer))
        return F.pad(states.new_full((1, self.shape[1], states.shape[1], 1), self.size), (0, states.shape[1] - 1))


@torch.no_grad()
def place_attention_obstacle(backbone: Any) -> str:
    """Why a backbone cannot take place attention, found by trying it. Empty if it can."""
    layers = {layer.layer_idx for layer in bias.attention_layers(backbone)}
    if not layers or "position_ids" not in inspect.signature(backbone.forward).parameters:
        return "it lacks attention layers of transformers' common kind, or position_ids"
    ids = torch.arange(2, 6, device=backbone.get_input_embeddings().weight.device)[None]

    def run(positions: Tensor | None, **others: Any) -> Tensor:
        inputs = BackboneInputs(ids, torch.ones_like(ids), positions)
        return run_backbone(backbone, Request(inputs, arguments={"use_cache": False, **others})).states

    handles = bias.connect(backbone)
    try:
        bias.check_implementation(backbone)
        trials = [_TrialBias(attention_shape(backbone.config), size) for size in (0, 9)]
        with probing(backbone):
            if not torch.allclose(run(None), run(ids - 2), atol=1e-3):
                return "it counts positions in a way of its own"
            without, biased = (run(None, **{bias.KEYWORD: trial}) for trial in trials)
    except (AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        return str(error).rstrip(".")
    finally:
        for handle in handles:
            handle.remove()
    reached = trials[0].layers == layers and not torch.equal(without, biased)
    return "" if reached else "it does not pass a bias on to its attention layers"
