"""What `NumValueForCausalLM.forward` returns."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput


@dataclass
class NumberStates(ModelOutput):
    """One row for each of the batch's N numbers, in reading order. Without `<num>`, the two vectors are None.

    Attributes:
        positions: (N, 2) row and column of the `<num>`, or else of the number's first token.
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
        head_predictions: by name, what each registered head predicts, with one row for each `<num>`.
    """

    loss_terms: dict[str, Tensor] | None = None
    number_states: NumberStates | None = None
    fallback_count: Tensor | None = None
    head_predictions: dict[str, Tensor] | None = None

    @classmethod
    def of(cls, output: Mapping[str, Any]) -> "NumValueOutput":
        """From a backbone's `output`, or a dict like it."""
        return cls(**{field.name: output.get(field.name) for field in fields(cls)})

    def as_asked(self, return_dict: bool | None) -> Any:
        return self.to_tuple() if return_dict is False else self
