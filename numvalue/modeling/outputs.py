"""What `NumValueForCausalLM.forward` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput

from numvalue.modeling.compat import CACHE


@dataclass
class NumberStates(ModelOutput):
    """One row for each of the batch's N `<num>` tokens, in reading order.

    Attributes:
        positions: (N, 2) row and column of the `<num>`.
        given: (N,) bool. True where the logits saw `embedded`, False where they saw `projected`.
        embedded: (N, E) f(x).
        projected: (N, E) proj(h).
    """

    positions: Tensor | None = None
    given: Tensor | None = None
    embedded: Tensor | None = None
    projected: Tensor | None = None


@dataclass
class NumValueOutput(CausalLMOutputWithPast):
    """A causal LM's usual output, from the projected pass, and these.

    Attributes:
        loss_terms: with labels, each term by name, before its weight.
        number_states: with `output_number_states=True`.
        fallback_count: how many numbers lay past the limits and got the fallback vector, if any did.
    """

    loss_terms: dict[str, Tensor] | None = None
    number_states: NumberStates | None = None
    fallback_count: Tensor | None = None

    @classmethod
    def of(cls, output: Mapping[str, Any], **extras: Any) -> "NumValueOutput":
        """From the backbone's `output`."""
        return cls(**{name: output.get(name) for name in ("logits", CACHE, "hidden_states", "attentions")} | extras)
