"""The two passes over a whole text: the first with f(x) at every number, the second with proj(h) at emitted ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from numvalue.losses.targets import IGNORE, Targets
from numvalue.modeling.backbone import Pass, Request, no_logits, router_loss, run_backbone, spread, states_before
from numvalue.modeling.compat import CACHE
from numvalue.modeling.generation import DecodingState, remember
from numvalue.modeling.objective import length_loss, reconstruction, refuse_backward
from numvalue.modeling.outputs import NumberStates, NumValueOutput
from numvalue.modeling.places import PLACES
from numvalue.modeling.prefix import SecondPass, SharedPrefix, obstacle

if TYPE_CHECKING:
    from numvalue.modeling.model import NumValueForCausalLM


@dataclass(frozen=True)
class Call:
    """What `forward` was asked."""

    input_ids: Tensor
    labels: Tensor | None
    given_mask: Tensor | None
    digit_weights: Tensor | None
    num_items_in_batch: Tensor | int | None
    keep: Callable[[Tensor], Tensor]  #: picks the states that get the returned logits
    inputs: dict[str, Any]  #: for each pass
    caching: dict[str, Any]  #: for the last one
    loss_only: bool
    output_number_states: bool


@torch.compiler.disable(recursive=False)
def run_passes(model: "NumValueForCausalLM", call: Call) -> NumValueOutput:
    """`torch.compile` gets the backbone. The stages around it have shapes that depend on the text, and stay eager."""
    stages = _Stages(model, call)
    last = run_backbone(model.backbone, stages.first())
    if not stages.one_pass:
        request = stages.second(last)
        del last  # with its logits
        last = run_backbone(model.backbone, request)
    return stages.output(last)


class _Stages:
    @torch.compiler.disable
    def __init__(self, model: "NumValueForCausalLM", call: Call) -> None:
        self.model, self.call = model, call
        labels, given_mask = call.labels, call.given_mask
        self.targets, self.keep = None, call.keep
        if labels is not None:
            self.targets = Targets(labels, shift=True, weights=call.digit_weights, total=call.num_items_in_batch)
            self.keep = self.targets.select if call.loss_only else call.keep

        self.numbers = numbers = model._read(call.input_ids, call.inputs["attention_mask"])
        self.labelled = torch.zeros_like(numbers.has_value) if labels is None else numbers.any_token(labels != IGNORE)
        offered = labels is not None if given_mask is None else given_mask[numbers.rows, numbers.starts].bool()
        self.given = numbers.has_value & ~self.labelled & offered
        # What a mask leaves unmarked and unlabelled is the model's own output, which is never refused.
        own_output = None if given_mask is None else ~self.given & ~self.labelled
        self.encoded = model.num_encoder(numbers.values, numbers.rows, own_output)
        self.vectors = self.encoded.placed(numbers, self.given, call.input_ids.shape)

        self.lengths = torch.ones_like(numbers.rows)
        if model.config.emitted_places:
            counts = [len(value.whole) if value else 1 for value in numbers.values]
            self.lengths = self.lengths.new_tensor(counts).clamp(1, PLACES)
        self.trail: Tensor | None = None

        self.emits = not self.given.all()
        # Under FSDP each pass gathers weights, so every process must make as many.
        self.one_pass = not self.emits and not torch.distributed.is_initialized()
        self.prefix: SharedPrefix | None = None
        self.terms: dict[str, Tensor] = {}

    @torch.compiler.disable
    def first(self) -> Request:
        model, call = self.model, self.call
        vectors = self._with_places(self.vectors, self.lengths)
        if self.one_pass:
            model.last_second_pass = SecondPass("none", 0, "no number is emitted")
            return model._request(call.input_ids, vectors, self.keep, **call.inputs, **call.caching)
        self.emitted = self._spread(~self.given[:, None])
        self.reason = self._obstacle()
        if not self.reason:
            self.prefix = SharedPrefix.plan(self._changed(), call.inputs, model._sharing.by_row)
            self.reason = "" if self.prefix else "the rows begin with an emitted number"
        inputs = self.prefix.first_inputs(call.inputs) if self.prefix else {**call.inputs, "use_cache": False}
        select = no_logits if self.targets is None else self.targets.select
        return model._request(call.input_ids, vectors, select, **inputs)

    @torch.compiler.disable
    def second(self, first: Pass) -> Request:
        model, call, ids, states = self.model, self.call, self.call.input_ids, first.states
        if self.targets is not None:
            objective = model._bound_objective()
            batch = objective.read(first.output["logits"], self.targets, cross_entropy=True, selected=True)
            self.terms["emb"] = objective.cross_entropy(batch)
        self._note_router(first)
        self._project(states)
        vectors = torch.where(self.emitted.to(self.vectors.device), self._spread(self.projected), self.vectors)
        vectors = self._with_places(vectors, self.predicted.lengths)
        if self.prefix and not self.prefix.is_filled(ids.shape[1]):
            self.prefix, self.reason = None, "the backbone did not fill the cache"
        if (prefix := self.prefix) is None:
            model.last_second_pass = SecondPass("full", ids.numel(), self.reason)
            return model._request(ids, vectors, self.keep, **call.inputs, **call.caching)
        model.last_second_pass = SecondPass("shared_prefix", prefix.columns.numel())
        return model._request(
            prefix.window(ids),
            prefix.window(vectors),
            lambda window: self.keep(prefix.put(states, window)),
            **prefix.second_inputs(call.inputs),
            output_router_logits=False if "aux_loss" in first.output else None,
        )

    @torch.compiler.disable
    def output(self, last: Pass) -> NumValueOutput:
        call, numbers, logits = self.call, self.numbers, last.output["logits"]
        if self.one_pass:
            self._project(last.states)
            self._note_router(last)
        shared = {"logits": logits} if self.prefix else last.output  # nobody asked for the prefix's cache
        guessed = self.emits and call.given_mask is None and call.labels is None
        state = DecodingState(call.input_ids.shape[1], generated=False, guessed=guessed, trail=self.trail)
        remember(shared.get(CACHE), state, last.states)

        extras: dict[str, Any] = {"logits": None} if call.loss_only else {}
        if self.targets is not None:
            terms = self._terms(logits, self.targets)
            extras.update(loss=self.model._loss(terms, self.targets), loss_terms=terms)
        elif self.model.training and numbers.values and logits.requires_grad:
            logits.register_hook(refuse_backward)
        if call.output_number_states:
            positions = torch.stack([numbers.rows, numbers.starts], 1)
            extras["number_states"] = NumberStates(positions, self.given, self.encoded.vectors, self.projected)
        if self.encoded.fallback_count:
            extras["fallback_count"] = call.input_ids.new_tensor(self.encoded.fallback_count)
        return NumValueOutput.of(shared, **extras)

    def _terms(self, logits: Tensor, targets: Targets) -> dict[str, Tensor]:
        objective = self.model._bound_objective()
        batch = objective.read(logits, targets, cross_entropy=True, selected=self.call.loss_only)
        proj = objective.cross_entropy(batch)
        counted = self.labelled & self.encoded.readable.to(self.labelled.device)
        rec = targets.share(reconstruction(self.projected, self.encoded.vectors, counted))
        terms = {"emb": proj, "proj": proj, "rec": rec, **objective.added(batch), **self.terms}
        if (length_logits := self.predicted.length_logits) is not None:
            counted = self.labelled & self.numbers.has_value
            terms["length"] = targets.share(length_loss(length_logits, self.lengths, counted)).to(rec.device)
        return terms

    def _note_router(self, first: Pass) -> None:
        loss = None if self.targets is None else router_loss(self.model.backbone, first.output, self.targets)
        if loss is not None:
            self.terms["router"] = loss

    def _project(self, states: Tensor) -> None:
        before = states_before(states, self.call.inputs["attention_mask"], self.numbers.rows, self.numbers.starts)
        self.predicted = self.model.num_projection(before)
        self.projected = self.predicted.vectors.to(self.encoded.vectors)

    def _with_places(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        """`lengths` (N,) are the true ones in the first pass, which also has f(x), and the predicted in the second."""
        if not self.model.config.emitted_places:
            return vectors
        at_starts = self._spread((lengths.to(self.given.device) * ~self.given)[:, None])[..., 0]
        vectors, self.trail = self.model._with_places(self.call.input_ids, vectors, at_starts, None, self.encoded)
        return vectors

    def _spread(self, vectors: Tensor) -> Tensor:
        return spread(vectors, self.numbers.rows, self.numbers.starts, self.call.input_ids.shape)

    def _obstacle(self) -> str:
        model, caching = self.model, self.call.caching
        if model.config.second_pass == "full":
            return "second_pass is 'full'"
        if caching[CACHE] is not None or caching["use_cache"] is not False:
            return "a cache is to be returned"
        return model._sharing.obstacle or obstacle(model.backbone, self.call.inputs)

    def _changed(self) -> Tensor:
        """(B, T) bool: where the second pass differs from the first, and its logits are of use."""
        labels, mask = self.call.labels, self.call.inputs["attention_mask"]
        changed = self.emitted[..., 0].cumsum(1) > 0
        if self.call.loss_only and labels is not None:
            return changed & torch.nn.functional.pad(labels[:, 1:] != IGNORE, (0, 1))
        return changed & (mask != 0) if self.model.training and mask is not None else changed
