"""`NumValueForCausalLM`: a causal LM whose `<num>` embeddings come from the numbers' values."""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel

from numvalue.errors import NumValueError
from numvalue.modeling.backbone import Pass, no_logits, run_backbone, spread, states_before
from numvalue.modeling.compat import CACHE
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.embedding import Projection, ValueEmbedding
from numvalue.modeling.generation import (
    DecodingState,
    NumValueGenerationMixin,
    Step,
    continue_cache,
    recall,
    remember,
)
from numvalue.modeling.inputs import check_inputs
from numvalue.modeling.objective import IGNORE, LABELS_WITHHELD, Targets, refuse_backward, warn_backward
from numvalue.modeling.outputs import NumberStates, NumValueOutput
from numvalue.modeling.prefix import SharedPrefix
from numvalue.modeling.values import Numbers, read_numbers
from numvalue.numerals import parse_numeral


class NumValueForCausalLM(PreTrainedModel, NumValueGenerationMixin):
    """A backbone, an encoder f(x) and a projection proj(h). Make one with `attach` or `from_pretrained`."""

    config: NumValueConfig
    config_class = NumValueConfig
    base_model_prefix = ""  # `base_model` stays the wrapper: a trainer that reached past it would skip our parts
    accepts_loss_kwargs = True
    supports_gradient_checkpointing = True
    # The backbone checks for itself what it supports.
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = _supports_attention_backend = True
    _no_split_modules = ("ValueEmbedding", "Projection")
    spellings: Tensor

    def __init__(self, config: NumValueConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.backbone = AutoModelForCausalLM.from_config(config.text_config) if backbone is None else backbone
        # Only our parts are cast: casting the wrapper would also round the backbone's float32 buffers.
        first, last = self.get_input_embeddings().weight, self.get_output_embeddings().weight
        self.encoder = ValueEmbedding(config).to(first.device, first.dtype)
        self.projection = Projection(config).to(last.device, first.dtype)
        self.register_buffer("spellings", torch.zeros(config.spelling_shape, dtype=torch.uint8, device=first.device))
        self.post_init()

    def init_weights(self) -> None:
        """Leave the weights alone: each part comes initialised, and a live backbone's are the user's."""

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Fill what `from_pretrained` did not find in the checkpoint, such as non-persistent buffers."""
        self.backbone.initialize_weights()
        for part in (self.encoder, self.projection):
            unset = {name: each for name, each in _tensors(part).items() if not hasattr(each, "_is_hf_initialized")}
            fresh = _tensors(type(part)(self.config)) if unset else {}
            for name, tensor in unset.items():
                tensor.copy_(fresh[name])
        if not hasattr(self.spellings, "_is_hf_initialized"):
            self.spellings.zero_()

    @classmethod
    def register_for_auto_class(cls, auto_class: object = None) -> None:
        """Do nothing, as `NumValueConfig` does."""

    @classmethod
    def _can_set_experts_implementation(cls) -> bool:
        return True

    def get_input_embeddings(self) -> Any:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    def get_output_embeddings(self) -> Any:
        return self.backbone.get_output_embeddings()

    def set_output_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_output_embeddings(value)

    def resize_token_embeddings(self, *args: Any, **kwargs: Any) -> Any:
        """Resize the backbone's vocabulary. Tokens added after `attach` are never read as part of a number."""
        return self.backbone.resize_token_embeddings(*args, **kwargs)

    def embed_numbers(self, numbers: Sequence[str]) -> Tensor:
        """f(x) for numbers written as text, such as `["12.5", "-3e8"]`: shape (N, E)."""
        if isinstance(numbers, str) or not all(isinstance(text, str) for text in numbers):
            raise NumValueError("embed_numbers takes a list of strings, such as ['12.5']: a float is not exact.")
        values = [parse_numeral(text) for text in numbers]
        return self.encoder(values)[0]

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        *,
        labels: Tensor | None = None,
        given_mask: Tensor | None = None,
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
            output_number_states: also return f(x) and proj(h) at each `<num>`.

        Returns:
            A `NumValueOutput`. Its `loss` is the weighted sum of `loss_terms` in training mode, and
            `loss_terms["proj"]` in eval mode.
        """
        if input_ids is None or kwargs.get("inputs_embeds") is not None:
            raise NumValueError("A numvalue model reads values from token ids. Pass input_ids, not inputs_embeds.")
        cache = past_key_values if cache is None else cache
        if use_cache is None and labels is not None and cache is None:
            use_cache = False
        step: Step | None = kwargs.pop("decoding_step", None)
        inputs = {"attention_mask": attention_mask, "position_ids": position_ids, **kwargs}
        final = {**inputs, CACHE: cache, "use_cache": use_cache}

        def keep(states: Tensor) -> Tensor:
            return states[:, -logits_to_keep:] if isinstance(logits_to_keep, int) else states[:, logits_to_keep]

        if step is None:
            check_inputs(input_ids, labels, given_mask, logits_to_keep, inputs)
            if labels is None and num_items_in_batch is not None:
                raise NumValueError(LABELS_WITHHELD)
            if (state := recall(cache)) is not None:
                if labels is not None or output_number_states:
                    raise NumValueError("labels and output_number_states need the whole text. Leave out the cache.")
                step = self._cached_step(input_ids, attention_mask, given_mask, state)

        if step is not None:
            last = self._run(input_ids, step.vectors, keep, **final)
            remember(last.output.get(CACHE), step.state, last.states)
            output = _output(last)
        else:
            targets = None if labels is None else Targets(labels, num_items_in_batch)
            output = self._two_passes(input_ids, labels, given_mask, targets, keep, inputs, final, output_number_states)
        return output.to_tuple() if return_dict is False else output

    def _two_passes(
        self,
        input_ids: Tensor,
        labels: Tensor | None,
        given_mask: Tensor | None,
        targets: Targets | None,
        keep: Callable[[Tensor], Tensor],
        inputs: dict[str, Any],
        final: dict[str, Any],
        output_number_states: bool,
    ) -> NumValueOutput:
        mask = inputs["attention_mask"]
        numbers = self._read(input_ids, mask)
        rows, starts = numbers.rows, numbers.starts
        labelled = torch.zeros_like(numbers.has_value) if labels is None else numbers.any_token(labels != IGNORE)
        offered = labels is not None if given_mask is None else given_mask[rows, starts].bool()
        given = numbers.has_value & ~labelled & offered

        # What a mask leaves unmarked and unlabelled is the model's own output, which is never refused.
        own_output = None if given_mask is None else ~given & ~labelled
        embedded, encoded = self.encoder(numbers.values, rows, own_output)
        encoded = encoded.to(given.device)
        too_long = numbers.has_value & ~encoded

        one_pass = bool(given.all())
        prefix = None
        if not one_pass and self.training and targets and not final["use_cache"] and final[CACHE] is None:
            prefix = SharedPrefix.plan(self.backbone, starts[~given], inputs)

        vectors = self._place(embedded, numbers, given, input_ids)
        if one_pass:
            first = self._run(input_ids, vectors, keep, **final)
        else:
            arguments = prefix.first_inputs(inputs) if prefix else {**inputs, "use_cache": False}
            first = self._run(input_ids, vectors, targets.select if targets else no_logits, **arguments)
        projected = self.projection(states_before(first.states, mask, rows, starts)).to(embedded)

        second = first
        if not one_pass:
            mixed = torch.where(given.to(embedded.device)[:, None], embedded, projected)
            vectors = self._place(mixed, numbers, given, input_ids)
            if prefix and (suffix := prefix.second_inputs(inputs, input_ids.shape[1])):
                cut = prefix.length
                shared = first.states[:, :cut]
                second = self._run(
                    input_ids[:, cut:], vectors[:, cut:], lambda rest: torch.cat([shared, rest], 1), **suffix
                )
                second = Pass({"logits": second.output["logits"]}, second.states)  # nobody asked for the cache
            else:
                second = self._run(input_ids, vectors, keep, **final)

        guessed = given_mask is None and labels is None and not one_pass
        state = DecodingState(input_ids.shape[1], generated=False, guessed=guessed)
        remember(second.output.get(CACHE), state, second.states)

        extras: dict[str, Any] = {}
        if targets is not None:
            proj = targets.cross_entropy(targets.select(second.output["logits"]))
            terms = {
                "emb": proj if one_pass else targets.cross_entropy(first.output["logits"]),
                "proj": proj,
                "rec": targets.reconstruction(projected, embedded, labelled & encoded),
            }
            extras.update(loss=self._loss(terms), loss_terms=terms)
        elif self.training and len(rows) and second.output["logits"].requires_grad:
            second.output["logits"].register_hook(refuse_backward)
        if output_number_states:
            extras["number_states"] = NumberStates(torch.stack([rows, starts], 1), given, embedded, projected)
        if too_long.any():
            extras["fallback_count"] = too_long.sum()
        return _output(second, **extras)

    def _loss(self, terms: dict[str, Tensor]) -> Tensor:
        if not self.training:
            loss = terms["proj"].clone()
            if loss.requires_grad:
                loss.register_hook(warn_backward)
            return loss
        # Our parts get a gradient from every batch, if only zero: DDP waits for each parameter on each rank.
        ours = chain(self.encoder.parameters(), self.projection.parameters())
        loss = terms["proj"].new_zeros(())
        loss = sum((0 * weight.flatten()[0].to(loss) for weight in ours), loss)
        return sum((getattr(self.config, f"{name}_weight") * term for name, term in terms.items()), loss)

    def _cached_step(
        self, input_ids: Tensor, mask: Tensor | None, given_mask: Tensor | None, state: DecodingState
    ) -> Step:
        """A caller's own decoding loop: new tokens after a filled cache."""
        new = input_ids.shape[1]
        given = torch.zeros_like(input_ids) if given_mask is None else given_mask
        vectors = continue_cache(self, input_ids, None if mask is None else mask[:, -new:], given.bool(), state)
        return Step(vectors, DecodingState(state.length + new, generated=False, guessed=state.guessed))

    def _run(self, input_ids: Tensor, vectors: Tensor, select: Callable[[Tensor], Tensor], **inputs: Any) -> Pass:
        present = {name: value for name, value in inputs.items() if value is not None}
        is_num = input_ids == self.config.num_token_id
        return run_backbone(self.backbone, input_ids, is_num, vectors, select, **present)

    def _read(self, input_ids: Tensor, mask: Tensor | None) -> Numbers:
        return read_numbers(input_ids, mask, self.spellings, self.config.num_token_id, self.config.place_values)

    def _place(self, vectors: Tensor, numbers: Numbers, given: Tensor, input_ids: Tensor) -> Tensor:
        """(B, T, E) for `run_backbone`, from one vector for each number."""
        return self.encoder.with_places(spread(vectors, numbers.rows, numbers.starts, input_ids.shape), numbers, given)

    def _given_vectors(self, input_ids: Tensor, mask: Tensor | None, given_mask: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, E) with f(x) at the given numbers, and (B, T) bool, set at each other `<num>`."""
        numbers = self._read(input_ids, mask)
        given = numbers.has_value & given_mask[numbers.rows, numbers.starts]
        values = [value if use else None for value, use in zip(numbers.values, given.tolist(), strict=True)]
        vectors, _ = self.encoder(values, numbers.rows)
        emitted = torch.zeros_like(input_ids, dtype=torch.bool).index_put((numbers.rows, numbers.starts), ~given)
        return self._place(vectors, numbers, given, input_ids).to(input_ids.device), emitted


def _tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(chain(module.named_parameters(), module.named_buffers()))


def _output(last: Pass, **extras: Any) -> NumValueOutput:
    shared = {name: last.output.get(name) for name in ("logits", CACHE, "hidden_states", "attentions")}
    return NumValueOutput(**shared, **extras)
