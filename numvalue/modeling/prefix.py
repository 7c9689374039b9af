"""The shared prefix: up to the first emitted number the two passes agree, so training need not repeat it."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from numvalue.modeling.compat import CACHE


@dataclass(frozen=True)
class SharedPrefix:
    """The first pass fills `cache`. The second takes `length` columns from it, and runs the rest."""

    length: int
    cache: DynamicCache

    @classmethod
    def plan(cls, backbone: Any, emitted_starts: Tensor, inputs: dict[str, Any]) -> "SharedPrefix | None":
        """None where two full passes are needed to be exact."""
        config = backbone.config
        if (
            # Other inputs may run along the tokens (token types), or ask for outputs that do (hidden states).
            not inputs.keys() <= {"attention_mask", "position_ids"}
            or config.output_hidden_states
            or config.output_attentions
            # Checkpointed layers drop the cache in silence.
            or any(getattr(module, "gradient_checkpointing", False) for module in backbone.modules())
            or not _can_be_cropped(backbone)
        ):
            return None
        length = int(emitted_starts.min())
        # A cache without a config keeps sliding layers whole, so that it can be cropped.
        return cls(length, DynamicCache()) if length else None

    def first_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return {**inputs, CACHE: self.cache, "use_cache": True}

    def second_inputs(self, inputs: dict[str, Any], total: int) -> dict[str, Any] | None:
        """Crop the cache. None if the backbone turns out not to have filled it with all `total` columns."""
        if any(layer.get_seq_length() != total for layer in self.cache.layers) or not self.cache.layers:
            return None
        self.cache.crop(self.length - total)
        positions = inputs["position_ids"]
        return {
            **self.first_inputs(inputs),
            "position_ids": None if positions is None else positions[..., self.length :],
        }


def _can_be_cropped(backbone: Any) -> bool:
    """Whether all that the backbone remembers is keys and values. A recurrent state cannot be wound back."""
    if getattr(backbone, "_is_stateful", False) or not backbone._supports_default_dynamic_cache():
        return False
    layers = DynamicCache(config=backbone.config).layers
    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
