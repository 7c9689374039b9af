"""One pass through any backbone, with our vectors in its embeddings."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from torch import Tensor, nn

from numvalue.errors import NumValueError
from numvalue.losses.targets import Targets
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.workarounds import CACHE, around_backbone, eager, of_any_size, repacking_layers

Select = Callable[[Tensor], Tensor]


def no_logits(states: Tensor) -> Tensor:
    """The `select` of a pass that is run for its states alone."""
    return states[:, :0]


def keeping(logits_to_keep: int | Tensor) -> Select:
    return lambda states: states[:, slice(-logits_to_keep, None) if isinstance(logits_to_keep, int) else logits_to_keep]


class Request(NamedTuple):
    """A pass to be run."""

    inputs: BackboneInputs
    select: Select = no_logits  #: picks, from the states, those that get logits
    arguments: Mapping[str, Any] = {"use_cache": False}  #: the backbone's others. None stands for a default
    any_size: bool = False  #: whether to compile it for all sizes at once, since two kinds of pass share few graphs


@eager
def asks_for_cache(arguments: Mapping[str, Any]) -> bool:
    return arguments[CACHE] is not None or arguments["use_cache"] is not False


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
    if not hooks.injected or len(hooks.states) != 1 or hooks.states[0].shape[:-1] != request.inputs.ids.shape:
        raise NumValueError(
            f"{type(backbone).__name__} did not run its input embedding and its output layer once over all "
            "tokens, so numvalue cannot place its vectors. Turn off fused output layers, or use another backbone."
        )
    if (dropped := request.inputs.dropped) is not None and output.get("hidden_states") is not None:
        output["hidden_states"] = tuple(map(dropped.restore, output["hidden_states"]))
    return Pass(output, hooks.states[0])


class _Hooks:
    @eager
    def __init__(self, backbone: Any, request: Request) -> None:
        inputs, self.select, others, self.any_size = request
        self.inputs, self.dropped = inputs.shortened(backbone), inputs.dropped
        if self.dropped is not None and (types := others.get("token_type_ids")) is not None:
            others = {**others, "token_type_ids": self.dropped.cut(types[:, -inputs.ids.shape[1] :])}
        text = dict(zip(("input_ids", "attention_mask", "position_ids"), self.inputs, strict=False))
        adjusted = inputs.adjust(inputs, backbone) if inputs.adjust else {}
        self.arguments = {name: each for name, each in {**text, **adjusted, **others}.items() if each is not None}
        for name in text.keys() & self.arguments.keys() if self.any_size else ():  # a view's strides would cost a graph
            self.arguments[name] = of_any_size(self.arguments[name].clone(), 0, 1)
        self.thread = threading.get_ident()  # while our hooks are on, other threads' calls also run them
        self.injected = self.inputs.vectors is None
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
        assert self.inputs.vectors is not None
        output = inject(output, self.inputs.ids, self.inputs.num_token_id, self.inputs.vectors)
        return of_any_size(output, 0, 1) if self.any_size else output

    @eager
    def capture(self, module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...] | None:
        if threading.get_ident() != self.thread:
            return None
        self.states.append(args[0] if self.dropped is None else self.dropped.restore(args[0]))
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
