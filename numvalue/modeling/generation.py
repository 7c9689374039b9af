"""Decoding, for the stock `generate()` and for any loop over `forward` with a cache.

The prompt's numbers get f(x). A `<num>` that the model writes gets proj(h) and keeps it. The h for that
travels on the cache, so that it follows beams and copies. `advance` is the one step that all of them take.
"""

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import GenerationConfig, GenerationMixin, StoppingCriteria, StoppingCriteriaList, StopStringCriteria

from numvalue.errors import NumValueError
from numvalue.modeling.backbone.dropped_digits import DroppedDigits
from numvalue.modeling.backbone.inputs import BackboneInputs, History
from numvalue.modeling.backbone.run import Request, keeping, run_backbone
from numvalue.modeling.build_inputs import build_inputs, build_next_token, project
from numvalue.modeling.guards import check_shape
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.outputs import NumValueOutput
from numvalue.modeling.parts.embedding import Encoded
from numvalue.modeling.parts.projection import Projected
from numvalue.modeling.workarounds import CACHE, around_backbone, eager

_STATE, _EARLIER = "numvalue_state", "numvalue_earlier_state"
EXACT_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")


class DecodingState(NamedTuple):
    """What a cache must remember for us."""

    length: int  #: tokens in the cache
    last: Tensor  #: (B, H), the state of the last token
    history: History
    generated: bool  #: whether `generate()` filled it last; the token that comes next is then the model's own
    guessed: bool  #: whether it holds numbers that a bare `forward` took to be emitted
    mask: Tensor | None = None  #: this and the next are those of `DroppedDigits`, with `given_digits=False`
    dropped: Tensor | None = None


class Step(NamedTuple):
    """One pass of decoding."""

    inputs: BackboneInputs
    before: DecodingState | None = None
    generated: bool = False

    @around_backbone
    def run(self, backbone: Any, mask: Any, positions: Any, keep: int | Tensor, arguments: Any) -> NumValueOutput:
        """Run the pass, and leave the state after it on the cache."""
        inputs, before, generated = self
        request = Request(inputs._replace(mask=mask, positions=positions), keeping(keep), arguments)
        done = run_backbone(backbone, request)
        cached, guessed = (before.length, before.guessed) if before else (0, False)
        save_decoding_state(done.output.get(CACHE, arguments[CACHE]), inputs, done.states, guessed, generated, cached)
        if generated and (cache := done.output.get(CACHE)) is not None:
            setattr(cache, _EARLIER, before)  # on some devices generate() runs one step too far, and then crops it
        return NumValueOutput.of(done.output)


@eager
def save_decoding_state(
    cache: Any, inputs: BackboneInputs, states: Tensor, guessed: bool, generated: bool = False, cached: int = 0
) -> None:
    """Leave on the cache the state after `inputs`, which followed `cached` tokens."""
    if cache is not None:
        length, last = cached + inputs.ids.shape[1], states[:, -1].detach().clone()
        state = DecodingState(length, last, inputs.history, generated, guessed)
        if (dropped := inputs.dropped) is not None:
            state = state._replace(length=dropped.mask.shape[1], mask=dropped.mask, dropped=dropped.dropped)
        setattr(cache, _STATE, state)
        setattr(cache, _EARLIER, None)


@eager
def load_decoding_state(cache: Any, *, wants_whole_text: bool = False) -> DecodingState | None:
    """The state on a cache that holds tokens, and None for no cache or an empty one."""
    if (length := 0 if cache is None else int(cache.get_seq_length())) == 0:
        return None
    states: list[DecodingState | None] = [getattr(cache, name, None) for name in (_STATE, _EARLIER)]
    if (state := next((each for each in states if each is not None and each.length == length), None)) is None:
        raise NumValueError(
            "This cache was cropped, or filled by another model, so the state before its next token is lost. "
            "Pass the whole text without the cache."
        )
    if wants_whole_text:
        raise NumValueError("labels and output_number_states need the whole text. Leave out the cache.")
    return state


def select_rows(cache: Any, rows: Tensor) -> Any:
    """Keep these rows of any model's cache, in this order, with our state if it has one."""
    cache.reorder_cache(rows)
    if (state := getattr(cache, _STATE, None)) is not None:
        kept = (each[rows.to(each.device)] if isinstance(each, Tensor) else each for each in state)
        history = {name: each[rows.to(each.device)] for name, each in state.history.items()}
        setattr(cache, _STATE, DecodingState._make(kept)._replace(history=history))
        setattr(cache, _EARLIER, None)
    return cache


def _refuse_inexact(config: GenerationConfig, arguments: dict[str, Any]) -> None:
    mode = config.get_generation_mode(arguments.get("assistant_model"))
    inexact = {
        mode.value: (mode.value not in EXACT_MODES, "it does not feed one chosen token at a time"),
        "custom_generate": (arguments.get("custom_generate") is not None, "it may not follow the given/emitted rule"),
        "inputs_embeds": (arguments.get("inputs_embeds") is not None, "values are read from token ids"),
        "prefill_chunk_size": (config.prefill_chunk_size is not None, "a chunk may end inside a number"),
        "guidance_scale": (config.guidance_scale not in (None, 1), "the second prompt's numbers would not be given"),
        "token_healing": (config.token_healing, "it changes the prompt after its numbers are marked"),
        "continuous batching": (config.cache_implementation == "paged", "it packs rows together"),
    }
    for name, (used, reason) in inexact.items():
        if used:
            raise NumValueError(
                f"A numvalue model cannot generate with {name}: {reason}. "
                "Use greedy search, sampling or beam search on input_ids."
            )


class _WithoutNum(StoppingCriteria):
    """Shows a `StopStringCriteria` the latest tokens without the `<num>` among them, which would break a match."""

    def __init__(self, criterion: Any, num_token_id: int) -> None:
        self.criterion, self.num_token_id = criterion, num_token_id

    def __call__(self, input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Tensor:
        ids = input_ids[:, -2 * self.criterion.maximum_token_len :]
        is_text = ids != self.num_token_id
        return self.criterion(ids.gather(1, is_text.long().argsort(dim=1, stable=True)), scores) & is_text[:, -1]


class NumValueGenerationMixin(GenerationMixin):
    """The half of `NumValueForCausalLM` that decodes."""

    def generate(self, inputs: Tensor | None = None, generation_config: Any = None, *args: Any, **kwargs: Any) -> Any:
        """The stock `generate()`. The prompt's numbers are given, or those that `given_mask` marks."""
        kwargs |= zip(list(inspect.signature(super().generate).parameters)[2:], args, strict=False) if args else ()
        if not self._takes_cache:
            kwargs["use_cache"] = False
        config, _ = self._prepare_generation_config(generation_config, **kwargs)
        _refuse_inexact(config, kwargs)
        prompt = kwargs.get("input_ids") if inputs is None else inputs
        if prompt is not None:
            if kwargs.get("given_mask") is None:
                kwargs["given_mask"] = torch.ones_like(prompt, dtype=torch.bool)
            check_shape("given_mask", kwargs["given_mask"], prompt)
        criteria = list(kwargs.get("stopping_criteria") or ())
        if config.stop_strings is not None and kwargs.get("tokenizer") is not None:
            criteria.append(StopStringCriteria(kwargs["tokenizer"], config.stop_strings))
            kwargs["stop_strings"] = None
        kwargs["stopping_criteria"] = StoppingCriteriaList(
            _WithoutNum(each, self.config.num_token_id) if isinstance(each, StopStringCriteria) else each
            for each in criteria
        )
        return super().generate(inputs, generation_config, **kwargs)

    def init_continuous_batching(self, *args: Any, **kwargs: Any) -> None:
        _refuse_inexact(GenerationConfig(cache_implementation="paged"), {})

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, given_mask: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = self.backbone.prepare_inputs_for_generation(input_ids, **kwargs)
        new = inputs["input_ids"].shape[1]
        cache, mask, first = kwargs.get(CACHE), kwargs.get("attention_mask"), kwargs.get("is_first_iteration", False)
        state = load_decoding_state(cache) if first else getattr(cache, _STATE, None)
        given = input_ids.new_zeros(len(input_ids), 1) if given_mask is None else given_mask
        uncached = state is None or inputs.get(CACHE) is None  # Phi-3 drops its cache where its RoPE changes
        if uncached and new == input_ids.shape[1]:
            step = self._replay(input_ids, mask, kwargs.get("position_ids"), given, cached=cache is not None)
        elif state is not None and first:
            if state.dropped is not None:  # generate() has counted from the cache's length
                new = min(new, input_ids.shape[1] - state.dropped.shape[1])
            step = self._resume(state, input_ids, mask, given, new)
        elif state is not None and new == 1:
            step = self.advance(state, inputs["input_ids"], None, None)
        else:
            raise NumValueError(
                f"{type(self.backbone).__name__} does not decode one token at a time through a Cache, so the "
                "state before an emitted number is lost. Generate with use_cache=False."
            )
        return {**inputs, "decoding_step": step._replace(generated=True)}

    def _reorder_cache(self, cache: Any, beam_idx: Tensor) -> Any:
        return select_rows(cache, beam_idx)

    @eager
    def advance(self, state: DecodingState, ids: Tensor, mask: Tensor | None, given_mask: Tensor | None) -> Step:
        """The step for new tokens `ids` (B, t) after a filled cache. `mask` may cover the cache too."""
        if len(state.last) != len(ids):
            raise NumValueError(
                f"The cache was filled with {len(state.last)} rows, not {len(ids)}. Pass the whole text without it."
            )
        if given_mask is None and ids.shape[1] == 1:
            return Step(self._own_token(state, ids), state)
        own_mask = None if mask is None else mask[:, -ids.shape[1] :]
        layout = Layout.read(self, ids, own_mask, given_mask=given_mask)
        if layout.emitted_nums[:, 1:].any():
            raise NumValueError(
                "After a filled cache, only the first new token can be an emitted <num>: a later one needs the state "
                "before it. Mark the numbers with given_mask, feed one token at a time, or leave out the cache."
            )
        stand_in = self._project(state, layout.rows) if self.config.num_token else None
        dropped = DroppedDigits.given(layout, state, cached=True)
        return Step(build_inputs(self, layout, self._encode_given(layout), stand_in, dropped, state.history), state)

    def _project(self, state: DecodingState, rows: Tensor | slice) -> Projected:
        """The stand-ins for numbers that begin right after the cache."""
        rows = rows.to(state.last.device) if isinstance(rows, Tensor) else rows
        history = {name: each[:, -1].to(state.last.device)[rows] for name, each in state.history.items()}
        projected: Projected = self.num_projection(state.last[rows], history)
        return projected

    def _own_token(self, state: DecodingState, token: Tensor) -> BackboneInputs:
        """On a GPU the projection always runs: asking whether a token is `<num>` would wait for the device."""
        config = self.config
        projects = config.emitted_places or not token.is_cpu or (token == config.num_token_id).any()
        stand_in = self._project(state, slice(None)) if config.num_token and projects else None
        inputs = build_next_token(self, token, stand_in, state.history)
        if config.given_digits:
            return inputs
        dropped = DroppedDigits.of(np.zeros(token.shape, bool), None, state, token.device, cached=True)
        return inputs._replace(dropped=dropped)

    def _encode_given(self, layout: Layout) -> Encoded:
        values = [value if given else None for value, given in zip(layout.values, layout.host.given, strict=True)]
        encoded: Encoded = self.num_encoder(values, layout.rows)
        return encoded

    def _replay(self, ids: Tensor, mask: Tensor | None, positions: Any, given_mask: Tensor, cached: bool) -> Step:
        """The step for a whole text, as stepwise decoding has it. Each pass settles one more number in a row."""
        written = (0, ids.shape[1] - given_mask.shape[1])  # after the prompt. Of those, only each <num> is read
        readable = F.pad(torch.ones_like(given_mask), written).bool() | (ids == self.config.num_token_id)
        layout = Layout.read(self, ids, mask, positions, None, F.pad(given_mask, written), readable)
        encoded, dropped = self._encode_given(layout), DroppedDigits.given(layout, cached=cached)
        inputs = build_inputs(self, layout, encoded, None, dropped)
        for _ in range(int(layout.emitted_nums.sum(1).max())):
            stand_in = project(self, layout, run_backbone(self.backbone, Request(inputs)).states, inputs.history)
            inputs = build_inputs(self, layout, encoded, stand_in, dropped)
        return Step(inputs)

    def _resume(self, state: DecodingState, ids: Tensor, mask: Tensor | None, given_mask: Tensor, new: int) -> Step:
        """The step for the `new` tokens of a prompt that the caller's cache does not hold yet."""
        if state.guessed:
            raise NumValueError(
                "This cache was filled by forward() without given_mask, so its numbers were not given their values. "
                "Fill it with given_mask=torch.ones_like(input_ids, dtype=torch.bool)."
            )
        given_mask = given_mask[:, -new:].clone()
        if state.generated:
            given_mask[:, 0] = False
        else:
            layout = Layout.read(self, ids, None if mask is None else mask[:, -ids.shape[1] :])
            if ((layout.starts < ids.shape[1] - new) & (layout.ends > ids.shape[1] - new)).any():
                raise NumValueError("This cache ends inside a number of the prompt. End it before or after the number.")
        return self.advance(state, ids[:, -new:], mask, given_mask)
