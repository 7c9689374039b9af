"""One pass through any backbone, with our vectors in place of the `<num>` embeddings."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError


class Pass(NamedTuple):
    output: Any  #: what the backbone returned
    states: Tensor  #: (B, T, H), the input of its output layer


def no_logits(states: Tensor) -> Tensor:
    """The `select` of a pass that is run for its states alone."""
    return states[:, :0]


def run_backbone(
    backbone: Any,
    input_ids: Tensor,
    is_num: Tensor,
    vectors: Tensor,
    select: Callable[[Tensor], Tensor],
    **kwargs: Any,
) -> Pass:
    """Run `backbone` on `input_ids` (B, T). `vectors` (B, T, E) replace embeddings at `is_num`, and add elsewhere.

    `select` picks, from the states, those that get logits. Both ends work by hooks: `inputs_embeds` would
    skip what some backbones do to their embeddings, and calling the output layer ourselves would skip
    their scaling and capping of logits.
    """
    thread = threading.get_ident()  # while our hooks are on, other threads' calls also run them
    injected = False
    states = []

    def inject(module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        nonlocal injected
        if threading.get_ident() != thread or injected:  # GPT-2 embeds token types with the same module
            return None
        injected = True
        return output.masked_fill(is_num.to(output.device)[..., None], 0) + vectors.to(output)

    def capture(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != thread:
            return None
        states.append(args[0])
        return (select(args[0]), *args[1:])

    with (
        backbone.get_input_embeddings().register_forward_hook(inject),
        backbone.get_output_embeddings().register_forward_pre_hook(capture),
    ):
        output = backbone(input_ids=input_ids, **{**kwargs, "return_dict": True})
    if not injected or len(states) != 1 or states[0].shape[:-1] != input_ids.shape:
        raise NumValueError(
            f"{type(backbone).__name__} did not run its input embedding and its output layer once over all "
            "tokens, so numvalue cannot place its vectors. Turn off fused output layers, or use another backbone."
        )
    return Pass(output, states[0])


def states_before(states: Tensor, attention_mask: Tensor | None, rows: Tensor, columns: Tensor) -> Tensor:
    """(N, H): the state of the last real token before each (row, column), and zero where there is none."""
    places = torch.arange(states.shape[1], device=rows.device).expand(states.shape[:2])
    if attention_mask is not None:
        places = places.masked_fill(attention_mask == 0, -1).cummax(1).values
    before = F.pad(places, (1, 0), value=-1)[rows, columns].to(states.device)
    return states[rows.to(states.device), before].masked_fill((before < 0)[:, None], 0)


def spread(vectors: Tensor, rows: Tensor, columns: Tensor, shape: torch.Size) -> Tensor:
    """(B, T, E) with `vectors` (N, E) at their places, and zero elsewhere."""
    places = (rows.to(vectors.device), columns.to(vectors.device))
    return vectors.new_zeros(*shape, vectors.shape[-1]).index_put(places, vectors)
