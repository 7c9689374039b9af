"""Value-conditioned decoding for the stock `generate()`.

The prompt's numbers get f(x). A `<num>` that the model writes gets proj(h) and keeps it. The h for that
travels on the cache, so that it follows beams and copies.
"""

import inspect
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig, GenerationMixin
from transformers.generation import GenerationMode

from numvalue.errors import NumValueError
from numvalue.modeling.backbone import no_logits, states_before
from numvalue.modeling.compat import CACHE
from numvalue.modeling.inputs import check_shape

if TYPE_CHECKING:
    from numvalue.modeling.model import NumValueForCausalLM

_STATE = "numvalue_state"
Inputs = tuple[Tensor, Tensor | None]  # the vectors for `run_backbone`, and the trail with their tokens
_EXACT_MODES = (
    GenerationMode.GREEDY_SEARCH,
    GenerationMode.SAMPLE,
    GenerationMode.BEAM_SEARCH,
    GenerationMode.BEAM_SAMPLE,
)


@dataclass(frozen=True)
class DecodingState:
    """What a cache must remember for us."""

    length: int  #: tokens in the cache
    generated: bool  #: whether `generate()` filled it last; the token that comes next is then the model's own
    guessed: bool = False  #: whether it holds numbers that a bare `forward` took to be emitted
    last: Tensor | None = None  #: (B, H), the state of the last token
    trail: Tensor | None = None  #: of all tokens, with `emitted_places`


@dataclass(frozen=True)
class Step:
    """What one pass of decoding needs beyond the backbone's own inputs."""

    vectors: Tensor | None  #: (B, t, E), for `run_backbone`
    state: DecodingState  #: for the cache afterwards, still without `last`


def remember(cache: Any, state: DecodingState, states: Tensor) -> None:
    """Leave `state` on the cache, with the last of `states` (B, T, H)."""
    if cache is not None:
        setattr(cache, _STATE, replace(state, last=states[:, -1].detach().clone()))


def recall(cache: Any) -> DecodingState | None:
    """The state on a cache that holds tokens, and None for no cache or an empty one."""
    length = 0 if cache is None else int(cache.get_seq_length())
    if length == 0:
        return None
    state: DecodingState | None = getattr(cache, _STATE, None)
    if state is None or state.length != length:
        raise NumValueError(
            "This cache was cropped, or filled by another model, so the state before its next token is lost. "
            "Pass the whole text without the cache."
        )
    return state


def continue_cache(
    model: "NumValueForCausalLM",
    input_ids: Tensor,
    mask: Tensor | None,
    given_mask: Tensor,
    state: DecodingState,
) -> Inputs:
    """For tokens that follow a filled cache."""
    assert state.last is not None
    if len(state.last) != len(input_ids):
        raise NumValueError(
            f"The cache was filled with {len(state.last)} rows, not {len(input_ids)}. Pass the whole text without it."
        )
    vectors, emitted = model._given_vectors(input_ids, mask, given_mask)
    if emitted[:, 1:].any():
        raise NumValueError(
            "After a filled cache, only the first new token can be an emitted <num>: a later one needs the state "
            "before it. Mark the numbers with given_mask, feed one token at a time, or leave out the cache."
        )
    return _emit(model, input_ids, vectors, emitted, state)


def _emit(
    model: "NumValueForCausalLM", input_ids: Tensor, vectors: Tensor | None, emitted: Tensor, state: DecodingState
) -> Inputs:
    """With proj(h) in `vectors` where the first new token is an `emitted` `<num>`."""
    assert state.last is not None
    projected = model.num_projection(state.last[:, None])
    own = projected.vectors if vectors is None else projected.vectors.to(vectors)
    emitted = emitted.to(own.device)
    vectors = torch.where(emitted[..., None], own, 0 if vectors is None else vectors)
    return model._with_places(input_ids, vectors, projected.lengths.to(own.device) * emitted, state.trail)


def _replay(
    model: "NumValueForCausalLM",
    input_ids: Tensor,
    mask: Tensor | None,
    given_mask: Tensor,
    position_ids: Any,
) -> Inputs:
    """For a whole text, as stepwise decoding gives them. One pass per emitted number."""
    prompt = given_mask.shape[1]  # read alone: digits that the model appends do not change a given value
    vectors, emitted = model._given_vectors(
        input_ids[:, :prompt], None if mask is None else mask[:, :prompt], given_mask
    )
    lengths = torch.zeros_like(input_ids)
    if prompt == input_ids.shape[1] and not emitted.any():
        return model._with_places(input_ids, vectors, lengths, None)
    vectors = F.pad(vectors, (0, 0, 0, input_ids.shape[1] - prompt))
    emitted = torch.cat([emitted, input_ids[:, prompt:] == model.config.num_token_id], 1)
    order = emitted.cumsum(1) * emitted
    inputs = {"attention_mask": mask, "position_ids": position_ids, "use_cache": False}
    for turn in range(1, int(order.max()) + 1):
        rows, columns = (order == turn).nonzero(as_tuple=True)
        placed, _ = model._with_places(input_ids, vectors, lengths, None)
        states = model._run(input_ids, placed, no_logits, **inputs).states
        projected = model.num_projection(states_before(states, mask, rows, columns))
        vectors = vectors.index_put((rows, columns), projected.vectors.to(vectors))
        lengths[rows, columns] = projected.lengths.to(lengths)
    return model._with_places(input_ids, vectors, lengths, None)


def _resume(
    model: "NumValueForCausalLM",
    input_ids: Tensor,
    mask: Tensor | None,
    given_mask: Tensor,
    new: int,
    state: DecodingState,
) -> Inputs:
    """For the part of a prompt that the caller's cache does not hold yet."""
    if state.guessed:
        raise NumValueError(
            "This cache was filled by forward() without given_mask, so its numbers were not given their values. "
            "Fill it with given_mask=torch.ones_like(input_ids, dtype=torch.bool)."
        )
    mask = None if mask is None else mask[:, -input_ids.shape[1] :]
    given_mask = given_mask[:, -new:].clone()
    if state.generated:
        given_mask[:, 0] = False
    else:
        numbers, cut = model._read(input_ids, mask), input_ids.shape[1] - new
        if ((numbers.starts < cut) & (numbers.ends > cut)).any():
            raise NumValueError("This cache ends inside a number of the prompt. End it before or after the number.")
    return continue_cache(model, input_ids[:, -new:], None if mask is None else mask[:, -new:], given_mask, state)


def _step(model: "NumValueForCausalLM", token: Tensor, state: DecodingState) -> Inputs | tuple[None, None]:
    """For the `token` (B, 1) that each row has just written."""
    is_num = token == model.config.num_token_id
    if is_num.is_cpu and state.trail is None and not is_num.any():  # elsewhere, to ask would be to wait for the device
        return None, None
    return _emit(model, token, None, is_num, state)


def _refuse_inexact(config: GenerationConfig, arguments: dict[str, Any]) -> None:
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    for used, name, reason in (
        (mode not in _EXACT_MODES, mode.value, "it does not feed one chosen token at a time"),
        (
            arguments.get("custom_generate") is not None,
            "custom_generate",
            "it may not follow the given/emitted rule",
        ),
        (arguments.get("inputs_embeds") is not None, "inputs_embeds", "values are read from token ids"),
        (config.prefill_chunk_size is not None, "prefill_chunk_size", "a chunk may end inside a number"),
        (
            config.guidance_scale not in (None, 1),
            "guidance_scale",
            "the second prompt's numbers would not be given",
        ),
        (config.token_healing, "token_healing", "it changes the prompt after its numbers are marked"),
        (config.cache_implementation == "paged", "continuous batching", "it packs rows together"),
    ):
        if used:
            raise NumValueError(
                f"A numvalue model cannot generate with {name}: {reason}. "
                "Use greedy search, sampling or beam search on input_ids."
            )


class NumValueGenerationMixin(GenerationMixin):
    """The parts of `NumValueForCausalLM` that `generate()` calls."""

    @cached_property
    def _takes_cache(self) -> bool:
        """RWKV's state, for one, is no `Cache`. Such a backbone reads the whole text at each step."""
        return not {CACHE, "past_key_values"}.isdisjoint(inspect.signature(self.backbone.forward).parameters)

    def _supports_default_dynamic_cache(self) -> bool:
        return bool(self.backbone._supports_default_dynamic_cache())

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate()`. The prompt's numbers are given, or those that `given_mask` marks."""
        if not self._takes_cache:
            kwargs["use_cache"] = False
        config, _ = self._prepare_generation_config(generation_config, **kwargs)
        _refuse_inexact(config, kwargs)
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if prompt is not None:
            if kwargs.get("given_mask") is None:
                kwargs["given_mask"] = torch.ones_like(prompt, dtype=torch.bool)
            check_shape("given_mask", kwargs["given_mask"], prompt)
        return super().generate(inputs, generation_config, *args, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        _refuse_inexact(GenerationConfig(cache_implementation="paged"), {})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, given_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        model: Any = self
        inputs: dict[str, Any] = self.backbone.prepare_inputs_for_generation(input_ids, **kwargs)
        new = inputs["input_ids"].shape[1]
        cache, mask = kwargs.get(CACHE), kwargs.get("attention_mask")
        first = kwargs.get("is_first_iteration", False)
        state = recall(cache) if first else getattr(cache, _STATE, None)
        given = input_ids.new_zeros(len(input_ids), 1) if given_mask is None else given_mask

        vectors: Tensor | None
        if state is None and new == input_ids.shape[1]:
            vectors, trail = _replay(model, input_ids, mask, given.bool(), kwargs.get("position_ids"))
        elif state is not None and first:
            vectors, trail = _resume(model, input_ids, mask, given.bool(), new, state)
        elif state is not None and new == 1:
            vectors, trail = _step(model, inputs["input_ids"], state)
        else:
            raise NumValueError(
                f"{type(self.backbone).__name__} does not decode one token at a time through a Cache, so the "
                "state before an emitted number is lost. Generate with use_cache=False."
            )
        length = new + (state.length if state else 0)
        inputs["decoding_step"] = Step(vectors, DecodingState(length, generated=True, trail=trail))
        return inputs

    def _reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        cache.reorder_cache(beam_idx)
        state = getattr(cache, _STATE)
        trail = None if state.trail is None else state.trail[beam_idx.to(state.trail.device)]
        setattr(cache, _STATE, replace(state, last=state.last[beam_idx.to(state.last.device)], trail=trail))
        return cache
