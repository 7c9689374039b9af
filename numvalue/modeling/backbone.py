"""One pass through any backbone, with our vectors in its embeddings."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from numvalue.errors import NumValueError
from numvalue.losses.targets import Targets
from numvalue.modeling.bias import check_implementation
from numvalue.modeling.compat import around_backbone, eager, repacking_layers
from numvalue.modeling.feed import Feed

Select = Callable[[Tensor], Tensor]


def no_logits(states: Tensor) -> Tensor:
    """The `select` of a pass that is run for its states alone."""
    return states[:, :0]


def keeping(logits_to_keep: int | Tensor) -> Select:
    return lambda states: states[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


class Request(NamedTuple):
    """A pass to be run."""

    feed: Feed
    select: Select = no_logits  #: picks, from the states, those that get logits
    inputs: Mapping[str, Any] = {"use_cache": False}  #: the backbone's other arguments. None stands for a default


class Pass(NamedTuple):
    output: Any  #: what the backbone returned
    states: Tensor  #: (B, T, H), the input of its output layer


@around_backbone
def run_backbone(backbone: Any, request: Request, wrapped: Any = None) -> Pass:
    """Both ends work by hooks. `wrapped`, such as the backbone inside DDP, is called in its place.

    `inputs_embeds` would skip what some backbones do to their embeddings, and calling the output layer ourselves
    would skip their scaling and capping of logits.
    """
    hooks = _Hooks(backbone, request)
    try:
        output = (backbone if wrapped is None else wrapped)(**hooks.arguments, return_dict=True)
    finally:
        hooks.remove()
    if not hooks.injected or len(hooks.states) != 1 or hooks.states[0].shape[:-1] != request.feed.ids.shape:
        raise NumValueError(
            f"{type(backbone).__name__} did not run its input embedding and its output layer once over all "
            "tokens, so numvalue cannot place its vectors. Turn off fused output layers, or use another backbone."
        )
    if (short := request.feed.short) is not None and output.get("hidden_states") is not None:
        output["hidden_states"] = tuple(map(short.restore, output["hidden_states"]))
    return Pass(output, hooks.states[0])


class _Hooks:
    @eager
    def __init__(self, backbone: Any, request: Request) -> None:
        self.feed, self.select, inputs = request
        if (short := self.feed.short) is not None:
            self.feed = self.feed.shortened(backbone)
            if (types := inputs.get("token_type_ids")) is not None:
                inputs = {**inputs, "token_type_ids": short.cut(types[:, -short.back.shape[1] :])}
        self.short = short
        text = {"input_ids": self.feed.ids, "attention_mask": self.feed.mask, "position_ids": self.feed.positions}
        if self.feed.placed is not None:
            check_implementation(backbone)
            text |= self.feed.placed.arguments(*self.feed[:3])
        self.arguments = {name: each for name, each in {**text, **inputs}.items() if each is not None}
        self.thread = threading.get_ident()  # while our hooks are on, other threads' calls also run them
        self.injected = self.feed.vectors is None
        self.states: list[Tensor] = []
        self.handles = [backbone.get_output_embeddings().register_forward_pre_hook(self.capture)]
        if not self.injected:
            self.handles.append(backbone.get_input_embeddings().register_forward_hook(self.inject))

    @eager
    def remove(self) -> None:
        for handle in self.handles:
            handle.remove()

    @eager
    def inject(self, module: nn.Module, args: Any, output: Tensor) -> Tensor | None:
        if threading.get_ident() != self.thread or self.injected:  # GPT-2 embeds token types with the same module
            return None
        self.injected = True
        assert self.feed.vectors is not None
        return inject(output, self.feed.ids, self.feed.num_token_id, self.feed.vectors)

    @eager
    def capture(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != self.thread:
            return None
        self.states.append(args[0] if self.short is None else self.short.restore(args[0]))
        return (self.select(self.states[-1]), *args[1:])


def inject(embeddings: Tensor, ids: Tensor, num_token_id: int, vectors: Tensor) -> Tensor:
    """`vectors` in place of the embeddings of `<num>`, and added to the others."""
    return embeddings.masked_fill((ids == num_token_id).to(embeddings.device)[..., None], 0) + vectors.to(embeddings)


@contextmanager
def probing(backbone: Any, *, plainly: bool = False) -> Iterator[None]:
    """For trial passes: in eval mode, with an attention that runs where the backbone is, and leaving no trace.

    With `plainly`, the attention also has a backward pass and takes any dtype.
    """
    modes, repacking = {each: each.training for each in backbone.modules()}, repacking_layers(backbone)
    config = backbone.config.get_text_config()
    attention = config._attn_implementation
    on_cpu = backbone.get_input_embeddings().weight.is_cpu
    if stand_in := attention != "sdpa" if plainly else "flash" in str(attention) and on_cpu:
        config._attn_implementation = "eager"
    for layer in repacking:
        layer.support_avx512bf16_for_cpu = False
    backbone.eval()
    try:
        yield
    finally:
        if stand_in:
            config._attn_implementation = attention
        for layer in repacking:
            layer.support_avx512bf16_for_cpu = True
        for module, mode in modes.items():
            module.training = mode


def router_loss(backbone: Any, output: Any, targets: Targets) -> Tensor | None:
    """What a mixture of experts adds to its own loss under `output_router_logits`, as this micro-batch's share."""
    if not isinstance(loss := output.get("aux_loss"), Tensor):
        return None
    return targets.share(getattr(backbone.config.get_text_config(), "router_aux_loss_coef", 0.0) * loss * len(targets))
