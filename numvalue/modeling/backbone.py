"""One pass through any backbone, with our vectors in place of the `<num>` embeddings."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from numvalue.errors import NumValueError
from numvalue.losses.targets import Targets


class Pass(NamedTuple):
    output: Any  #: what the backbone returned
    states: Tensor  #: (B, T, H), the input of its output layer


class Request(NamedTuple):
    """A pass to be run."""

    input_ids: Tensor  #: (B, T)
    num_token_id: int
    vectors: Tensor | None  #: (B, T, E): they replace the embeddings of `<num>`, and add to the others
    select: Callable[[Tensor], Tensor]  #: picks, from the states, those that get logits
    inputs: dict[str, Any]


def no_logits(states: Tensor) -> Tensor:
    """The `select` of a pass that is run for its states alone."""
    return states[:, :0]


@torch.compiler.disable(recursive=False)
def run_backbone(backbone: Any, request: Request, wrapped: Any = None) -> Pass:
    """Both ends work by hooks. `wrapped`, such as the backbone inside DDP, is called in its place.

    `inputs_embeds` would skip what some backbones do to their embeddings, and calling the output layer ourselves
    would skip their scaling and capping of logits.
    """
    hooks = _Hooks(backbone, request)
    try:
        output = (backbone if wrapped is None else wrapped)(
            input_ids=request.input_ids, **{**request.inputs, "return_dict": True}
        )
    finally:
        hooks.remove()
    if not hooks.injected or len(hooks.states) != 1 or hooks.states[0].shape[:-1] != request.input_ids.shape:
        raise NumValueError(
            f"{type(backbone).__name__} did not run its input embedding and its output layer once over all "
            "tokens, so numvalue cannot place its vectors. Turn off fused output layers, or use another backbone."
        )
    return Pass(output, hooks.states[0])


class _Hooks:
    @torch.compiler.disable
    def __init__(self, backbone: Any, request: Request) -> None:
        self.request = request
        self.thread = threading.get_ident()  # while our hooks are on, other threads' calls also run them
        self.injected = request.vectors is None
        self.states: list[Tensor] = []
        self.handles = [backbone.get_output_embeddings().register_forward_pre_hook(self.capture)]
        if not self.injected:
            self.handles.append(backbone.get_input_embeddings().register_forward_hook(self.inject))

    @torch.compiler.disable
    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    @torch.compiler.disable
    def inject(self, module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        if threading.get_ident() != self.thread or self.injected:  # GPT-2 embeds token types with the same module
            return None
        self.injected = True
        ids, num_token_id, vectors, *_ = self.request
        assert vectors is not None
        return inject(output, ids, num_token_id, vectors)

    @torch.compiler.disable
    def capture(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != self.thread:
            return None
        self.states.append(args[0])
        return (self.request.select(args[0]), *args[1:])


def inject(embeddings: Tensor, ids: Tensor, num_token_id: int, vectors: Tensor) -> Tensor:
    """`vectors` in place of the embeddings of `<num>`, and added to the others."""
    return embeddings.masked_fill((ids == num_token_id).to(embeddings.device)[..., None], 0) + vectors.to(embeddings)


def router_loss(backbone: Any, output: Any, targets: Targets) -> Tensor | None:
    """What a mixture of experts adds to its own loss under `output_router_logits`, as this micro-batch's share."""
    if not isinstance(loss := output.get("aux_loss"), Tensor):
        return None
    return targets.share(getattr(backbone.config.get_text_config(), "router_aux_loss_coef", 0.0) * loss * len(targets))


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
