"""The two passes over a whole text: the first with f(x) at every number, the second with proj(h) at emitted ones."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from numvalue.losses.targets import IGNORE, Targets
from numvalue.modeling.backbone import Pass, no_logits, spread, states_before
from numvalue.modeling.compat import CACHE
from numvalue.modeling.generation import DecodingState, remember
from numvalue.modeling.objective import reconstruction, refuse_backward
from numvalue.modeling.outputs import NumberStates, NumValueOutput
from numvalue.modeling.prefix import SecondPass, SharedPrefix, obstacle
from numvalue.modeling.values import Numbers

if TYPE_CHECKING:
    from numvalue.modeling.model import NumValueForCausalLM


@dataclass(frozen=True)
class Call:
    """What `forward` was asked."""

    input_ids: Tensor
    labels: Tensor | None
    given_mask: Tensor | None
    targets: Targets | None
    keep: Callable[[Tensor], Tensor]  #: picks the states that get the returned logits
    inputs: dict[str, Any]  #: for each pass
    caching: dict[str, Any]  #: for the last one
    loss_only: bool
    output_number_states: bool


def run_passes(model: "NumValueForCausalLM", call: Call) -> NumValueOutput:
    ids, targets, mask = call.input_ids, call.targets, call.inputs["attention_mask"]
    numbers = model._read(ids, mask)
    rows, starts = numbers.rows, numbers.starts
    labelled = torch.zeros_like(numbers.has_value) if call.labels is None else numbers.any_token(call.labels != IGNORE)
    offered = call.labels is not None if call.given_mask is None else call.given_mask[rows, starts].bool()
    given = numbers.has_value & ~labelled & offered

    # What a mask leaves unmarked and unlabelled is the model's own output, which is never refused.
    own_output = None if call.given_mask is None else ~given & ~labelled
    encoded = model.encoder(numbers.values, rows, own_output, numbers.places)
    vectors = encoded.placed(numbers, given, ids.shape)

    # Under FSDP each pass gathers weights, so every process must make as many.
    emits = not given.all()
    one_pass = not emits and not torch.distributed.is_initialized()
    prefix, reason = (None, "no number is emitted") if one_pass else _plan(model, call, numbers, given)
    terms: dict[str, Tensor] = {}
    if one_pass:
        last = model._run(ids, vectors, call.keep, **call.inputs, **call.caching)
        states = last.states
    else:
        states = _first_pass(model, call, vectors, prefix, terms)
    projected = model.projection(states_before(states, mask, rows, starts)).to(encoded.vectors)

    if one_pass:
        model.last_second_pass = SecondPass("none", 0, reason)
    else:
        emitted = ~given.to(vectors.device)[:, None]
        vectors = torch.where(
            spread(emitted, rows, starts, ids.shape), spread(projected, rows, starts, ids.shape), vectors
        )
        last = _second_pass(model, call, vectors, states, prefix, reason)
    guessed = emits and call.given_mask is None and call.labels is None
    remember(last.output.get(CACHE), DecodingState(ids.shape[1], generated=False, guessed=guessed), last.states)

    logits, readable = last.output["logits"], encoded.readable.to(given.device)
    extras: dict[str, Any] = {"logits": None} if call.loss_only else {}
    if targets is not None:
        objective = model._bound_objective()
        batch = objective.read(logits, targets, cross_entropy=True, selected=call.loss_only)
        proj, rec = objective.cross_entropy(batch), reconstruction(projected, encoded.vectors, labelled & readable)
        terms = {"emb": terms.get("emb", proj), "proj": proj, "rec": targets.share(rec), **objective.added(batch)}
        extras.update(loss=model._loss(terms, targets), loss_terms=terms)
    elif model.training and len(rows) and logits.requires_grad:
        logits.register_hook(refuse_backward)
    if call.output_number_states:
        extras["number_states"] = NumberStates(torch.stack([rows, starts], 1), given, encoded.vectors, projected)
    if encoded.fallback_count:
        extras["fallback_count"] = ids.new_tensor(encoded.fallback_count)
    return NumValueOutput.of(last.output, **extras)


def _plan(model: "NumValueForCausalLM", call: Call, numbers: Numbers, given: Tensor) -> tuple[SharedPrefix | None, str]:
    """The shared prefix, or else why there is none."""
    if model.config.second_pass == "full":
        return None, "second_pass is 'full'"
    wants_cache = call.caching[CACHE] is not None or call.caching["use_cache"] is not False
    if reason := obstacle(model.backbone, model._sharing, call.inputs, wants_cache):
        return None, reason
    changed = spread(~given[:, None], numbers.rows, numbers.starts, call.input_ids.shape)[..., 0].cumsum(1) > 0
    if call.loss_only and call.labels is not None:
        changed &= torch.nn.functional.pad(call.labels[:, 1:] != IGNORE, (0, 1))
    elif model.training and (mask := call.inputs["attention_mask"]) is not None:
        changed &= mask != 0
    prefix = SharedPrefix.plan(changed, call.inputs, model._sharing.by_row)
    return prefix, "" if prefix else "the rows begin with an emitted number"


def _first_pass(
    model: "NumValueForCausalLM", call: Call, vectors: Tensor, prefix: SharedPrefix | None, terms: dict[str, Tensor]
) -> Tensor:
    """The states (B, T, H). L_emb goes into `terms`, and its logits are dropped before the next are made."""
    inputs = prefix.first_inputs(call.inputs) if prefix else {**call.inputs, "use_cache": False}
    first = model._run(call.input_ids, vectors, no_logits if call.targets is None else call.targets.select, **inputs)
    if call.targets is not None:
        objective = model._bound_objective()
        batch = objective.read(first.output["logits"], call.targets, cross_entropy=True, selected=True)
        terms["emb"] = objective.cross_entropy(batch)
    return first.states


def _second_pass(
    model: "NumValueForCausalLM", call: Call, vectors: Tensor, states: Tensor, prefix: SharedPrefix | None, reason: str
) -> Pass:
    ids = call.input_ids
    if prefix is None or not prefix.is_filled(ids.shape[1]):
        model.last_second_pass = SecondPass("full", ids.numel(), reason or "the backbone did not fill the cache")
        return model._run(ids, vectors, call.keep, **call.inputs, **call.caching)
    model.last_second_pass = SecondPass("shared_prefix", prefix.columns.numel())
    inputs = prefix.second_inputs(call.inputs)
    last = model._run(
        prefix.window(ids), prefix.window(vectors), lambda rest: call.keep(prefix.put(states, rest)), **inputs
    )
    return Pass({"logits": last.output["logits"]}, last.states)  # nobody asked for the cache
