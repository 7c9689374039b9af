"""`explain`: what a calculator wrote, and from what."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.mixture import Calculation
from numvalue.data.example import Messages
from numvalue.errors import NumValueError
from numvalue.inference.complete import completed
from numvalue.inference.rows import evaluating


class Explained(NamedTuple):
    text: str
    calculations: list[Calculation]  #: in the order of the text. Any other number in it is the backbone's own


@torch.no_grad()
def explain(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str | Messages],
    *,
    max_new_tokens: int = 256,
    batch_size: int = 64,
) -> list[Explained]:
    """As `complete`, with each number that the calculator head wrote."""
    if not isinstance(model.config, CalculatorConfig):
        raise NumValueError("Only a model with a calculator head has something to explain. Try smollm2-calculator.")
    found = []
    with evaluating(model):
        for row, reply in completed("explain", model, tokenizer, prompts, max_new_tokens, batch_size):
            ids, keep = torch.tensor([row.prompt + reply.ids], device=model.device), len(reply.ids) + 1
            output = model(ids, logits_to_keep=keep, output_calculations=True, use_cache=False)
            found.append(Explained(reply.text, output.calculations[0]))
    return found
