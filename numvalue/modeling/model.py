"""`NumValueForCausalLM`: a causal LM whose `<num>` embeddings come from the numbers' values."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from numvalue.errors import NumValueError
from numvalue.losses.composite import Composite
from numvalue.losses.targets import Targets
from numvalue.losses.vocabulary import Vocabulary
from numvalue.modeling.adapters import prepare_adapter
from numvalue.modeling.backbone import Pass, Request, run_backbone
from numvalue.modeling.card import CardMixin
from numvalue.modeling.compat import CACHE
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.embedding import Encoded, Projection, ValueEmbedding
from numvalue.modeling.emitted import place_vectors, trail_of
from numvalue.modeling.generation import (
    DecodingState,
    NumValueGenerationMixin,
    Step,
    continue_cache,
    recall,
    remember,
)
from numvalue.modeling.inputs import check_inputs
from numvalue.modeling.objective import LABELS_WITHHELD, warn_backward
from numvalue.modeling.outputs import NumValueOutput
from numvalue.modeling.passes import Call, run_passes
from numvalue.modeling.prefix import SecondPass, Sharing
from numvalue.modeling.routes import TrainerCheck, check_route
from numvalue.modeling.values import Numbers, read_numbers, spelled_texts
from numvalue.modeling.wrapper import Wrapper
from numvalue.numerals import parse_numeral


class NumValueForCausalLM(CardMixin, Wrapper, NumValueGenerationMixin):
    """A backbone, an encoder f(x) and a projection proj(h). Make one with `attach` or `from_pretrained`."""

    config: NumValueConfig
    config_class = NumValueConfig
    accepts_loss_kwargs = TrainerCheck()
    _no_split_modules = ("ValueEmbedding", "Projection")
    _keep_in_fp32_modules = ("num_encoder", "num_projection")  # which also keeps a quantiser off them
    spellings: Tensor
    #: How the last `forward` over a whole text made its projected pass.
    last_second_pass: SecondPass | None = None

    def __init__(self, config: NumValueConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.backbone = AutoModelForCausalLM.from_config(config.text_config) if backbone is None else backbone
        # Only our parts are cast: casting the wrapper would also round the backbone's float32 buffers.
        first, last = self.get_input_embeddings().weight, self.get_output_embeddings().weight
        # A registered class may hold tensors that are no buffers, and from_pretrained would leave those without values.
        with torch.device("cpu") if torch.get_default_device().type == "meta" else nullcontext():
            self.num_encoder = ValueEmbedding(config).to(first.device, first.dtype)
            self.num_projection = Projection(config).to(last.device, first.dtype)
            self.objective = _objective(config).to(last.device)
        self.register_buffer("spellings", torch.zeros(config.spelling_shape, dtype=torch.uint8, device=first.device))
        self.post_init()

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Fill what `from_pretrained` did not find in the checkpoint, such as non-persistent buffers."""
        self.backbone.initialize_weights()
        for part, make in (
            (self.num_encoder, ValueEmbedding),
            (self.num_projection, Projection),
            (self.objective, _objective),
        ):
            unset = {name: each for name, each in _tensors(part).items() if not hasattr(each, "_is_hf_initialized")}
            fresh = _tensors(make(self.config)) if unset else {}
            for name, tensor in unset.items():
                tensor.copy_(fresh[name])
        if not hasattr(self.spellings, "_is_hf_initialized"):
            self.spellings.zero_()

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, as `NumValueConfig` does."""

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resize the backbone's vocabulary. Tokens added after `attach` are never read as part of a number."""
        return self.backbone.resize_token_embeddings(*args, **kwargs)

    def embed_numbers(self, numbers: Sequence[str]) -> Tensor:
        """f(x) for numbers written as text, such as `["12.5", "-3e8"]`: shape (N, E)."""
        if isinstance(numbers, str) or not all(isinstance(text, str) for text in numbers):
            raise NumValueError("embed_numbers takes a list of strings, such as ['12.5']: a float is not exact.")
        values = [parse_numeral(text) for text in numbers]
        return self.num_encoder(values).vectors

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        given_mask: Tensor | None = None,
        digit_weights: Tensor | None = None,
        loss_only: bool = False,
        output_number_states: bool = False,
        cache: Any = None,
        past_key_values: Any = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        return_dict: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Logits from the projected pass, where given numbers have f(x) and emitted ones proj(h).

        Args:
            input_ids, attention_mask, position_ids: (B, T), as for the backbone.
            labels: (B, T), unshifted. A number is given if its `<num>` and its own tokens are all -100.
            given_mask: (B, T) bool. A number is given if this marks its `<num>` and none of its tokens is
                labelled. With neither this nor `labels`, no number is given.
            digit_weights: (B, T), for each label, its weight in the digit losses. 0 takes it out of them.
            loss_only: return no logits, and compute none at a position that predicts no label.
            output_number_states: also return f(x) and proj(h) at each `<num>`.

        Returns:
            A `NumValueOutput`. Its `loss` is the weighted sum of `loss_terms` in training mode, and
            `loss_terms["proj"]` in eval mode.
        """
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise NumValueError("A numvalue model reads values from token ids. Pass input_ids, not inputs_embeds.")
        prepare_adapter(self, training=self.training and labels is not None)
        cache = past_key_values if cache is None else cache
        if use_cache is None and labels is not None and cache is None:
            use_cache = False
        step: Step | None = kwargs.pop("decoding_step", None)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, **kwargs}
        caching = {CACHE: cache, "use_cache": use_cache}

        def keep(states: Tensor) -> Tensor:
            return states[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else states[:, logits_to_keep]

        if step is None:
            check_inputs(input_ids, labels, given_mask, logits_to_keep, inputs)
            check_route(inputs)
            if labels is None and num_items_in_batch is not None:
                raise NumValueError(LABELS_WITHHELD)
            if labels is None and (loss_only or digit_weights is not None):
                raise NumValueError("loss_only and digit_weights are for the loss. Pass labels too.")
            if (state := recall(cache)) is not None:
                if labels is not None or output_number_states:
                    raise NumValueError("labels and output_number_states need the whole text. Leave out the cache.")
                step = self._cached_step(input_ids, attention_mask, given_mask, state)

        if step is not None:
            last = self._run(input_ids, step.vectors, keep, **inputs, **caching)
            remember(last.output.get(CACHE, cache), step.state, last.states)
            output = NumValueOutput.of(last.output)
        else:
            call = Call(
                input_ids=input_ids,
                labels=labels,
                given_mask=given_mask,
                digit_weights=digit_weights,
                num_items_in_batch=num_items_in_batch,
                keep=keep,
                inputs=inputs,
                caching=caching,
                loss_only=loss_only,
                output_number_states=output_number_states,
            )
            output = run_passes(self, call)
        return output.to_tuple() if return_dict is False else output

    @cached_property
    def _sharing(self) -> Sharing:
        return Sharing.of(self.backbone)

    def _bound_objective(self) -> Composite:
        """It learns the tokens from `spellings`, which a checkpoint fills only after the model is built."""
        if self.objective.vocabulary is None:
            self.objective.bind(Vocabulary(spelled_texts(self.spellings)))
        return self.objective

    def _loss(self, terms: dict[str, Tensor], targets: Targets) -> Tensor:
        if not self.training:
            loss = terms["proj"].clone()
            if loss.requires_grad:
                loss.register_hook(warn_backward)
            return loss
        added = self.objective.weigh(terms, terms["proj"], targets)
        own = (getattr(self.config, f"{name}_weight") * terms[name] for name in ("emb", "proj", "rec"))
        return sum(own, added + terms.get("router", 0) + terms.get("length", 0))

    def _cached_step(
        self, input_ids: Tensor, mask: Tensor | None, given_mask: Tensor | None, state: DecodingState
    ) -> Step:
        """A caller's own decoding loop: new tokens after a filled cache."""
        new = input_ids.shape[1]
        given = torch.zeros_like(input_ids) if given_mask is None else given_mask
        vectors, trail = continue_cache(self, input_ids, None if mask is None else mask[:, -new:], given.bool(), state)
        return Step(vectors, DecodingState(state.length + new, generated=False, guessed=state.guessed, trail=trail))

    def _request(
        self, input_ids: Tensor, vectors: Tensor | None, select: Callable[[Tensor], Tensor], **inputs: Any
    ) -> Request:
        present = {name: value for name, value in inputs.items() if value is not None}
        return Request(input_ids, self.config.num_token_id, vectors, select, present)

    def _run(
        self, input_ids: Tensor, vectors: Tensor | None, select: Callable[[Tensor], Tensor], **inputs: Any
    ) -> Pass:
        return run_backbone(self.backbone, self._request(input_ids, vectors, select, **inputs))

    def _read(self, input_ids: Tensor, mask: Tensor | None) -> Numbers:
        return read_numbers(input_ids, mask, self.spellings, self.config.num_token_id, self.config.place_values)

    def _given_vectors(self, input_ids: Tensor, mask: Tensor | None, given_mask: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, E) with f(x) at the given numbers, and (B, T) bool, set at each other `<num>`."""
        numbers = self._read(input_ids, mask)
        given = numbers.has_value & given_mask[numbers.rows, numbers.starts]
        values = [value if use else None for value, use in zip(numbers.values, given.tolist(), strict=True)]
        vectors = self.num_encoder(values, numbers.rows).placed(numbers, given, input_ids.shape)
        emitted = torch.zeros_like(input_ids, dtype=torch.bool).index_put((numbers.rows, numbers.starts), ~given)
        return vectors.to(input_ids.device), emitted

    def _with_places(
        self, input_ids: Tensor, vectors: Tensor, lengths: Tensor, before: Tensor | None, encoded: Encoded | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """`vectors` (B, t, E) with the emitted digits' places, and the trail of all tokens so far. See `trail_of`."""
        if not self.config.emitted_places:
            return vectors, None
        table = (encoded or self.num_encoder([])).places
        assert table is not None
        trail = trail_of(input_ids, lengths, self.spellings, before)
        return vectors + place_vectors(trail, table, input_ids.shape[1]).to(vectors), trail


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _objective(config: NumValueConfig) -> Composite:
    objective = Composite(config.losses, config.cross_entropy, stored=True)
    objective.allocate(config.spelling_shape[0])
    return objective
