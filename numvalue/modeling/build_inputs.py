"""From the numbers of a text, and their vectors, to what the backbone is given."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.modeling.backbone.dropped_digits import DroppedDigits
from numvalue.modeling.backbone.inputs import BackboneInputs, History
from numvalue.modeling.numbers.layout import Layout
from numvalue.modeling.numbers.place_values import place_history, place_vectors
from numvalue.modeling.parts.embedding import Encoded
from numvalue.modeling.parts.projection import Projected
from numvalue.modeling.workarounds import eager

_PLACES = "place_history"  # its name in a `History`


@eager
def build_inputs(
    model: Any,
    layout: Layout,
    encoded: Encoded,
    stand_in: Projected | None = None,
    dropped: DroppedDigits | None = None,
    earlier: History | None = None,
) -> BackboneInputs:
    """Each `<num>` gets f(x), and each digit what its place calls for. `earlier` is of the tokens in the cache.

    With a `stand_in`, an emitted number gets its proj(h) and its predicted length, so nothing of its value is left.
    """
    config, vectors, starts = layout.config, encoded.vectors, layout.document_starts
    given = layout.given.to(vectors.device)
    if stand_in is not None:
        vectors = torch.where(given[:, None], vectors, stand_in.vectors.to(vectors))
    vectors = layout.spread(vectors)
    if encoded.places is not None and layout.places is not None:
        tokens, owners, places = layout.places.to(vectors.device)
        added = F.embedding(places, encoded.places) * given[owners, None]  # a true place tells how many digits come
        vectors = vectors.flatten(0, 1).index_add(0, tokens, added.to(vectors)).view_as(vectors)
    digits = lengths = None
    if config.emitted_places:
        predicted = stand_in and stand_in.whole_digits
        digits = layout.spread((layout.whole_digits if predicted is None else predicted).to(given.device) * ~given)
    if config.place_attention:
        lengths = layout.lengths
        if stand_in is not None and stand_in.lengths is not None:
            lengths = lengths.where(layout.given, stand_in.lengths.likeliest().to(lengths.device))
        lengths = layout.spread(lengths)
    mask = layout.mask if starts is None else None  # with one, transformers would not look for documents
    inputs = BackboneInputs(layout.ids, mask, layout.positions, vectors, config.num_token_id, {}, None, dropped, starts)
    return _with_places(model, inputs, encoded.places, digits, lengths, earlier or {})


def build_next_token(model: Any, token: Tensor, stand_in: Projected | None, earlier: History) -> BackboneInputs:
    """The fast path for the `token` (B, 1) that each row has just written. Without a `stand_in`, none is `<num>`."""
    num_token_id, vectors, table, digits, lengths = model.config.num_token_id, None, None, None, None
    if stand_in is not None:
        is_num = (token == num_token_id).to(stand_in.vectors.device)
        vectors = torch.where(is_num, stand_in.vectors, 0)[:, None]
        lengths = stand_in.lengths and stand_in.lengths.likeliest()[:, None]
        if (counts := stand_in.whole_digits) is not None:
            table, digits = model.num_encoder([]).places, counts[:, None] * is_num
    inputs = BackboneInputs(token, None, None, vectors, num_token_id)
    return _with_places(model, inputs, table, digits, lengths, earlier)


def _with_places(
    model: Any, inputs: BackboneInputs, table: Any, digits: Tensor | None, lengths: Tensor | None, earlier: History
) -> BackboneInputs:
    """Add `emitted_places`, from `digits`, and place attention, from `lengths`. Each is (B, T), and read at `<num>`."""
    ids, vectors, history, adjust = inputs.ids, inputs.vectors, {}, None
    if digits is not None and vectors is not None:
        history[_PLACES] = place_history(ids, digits, model.spellings, earlier.get(_PLACES), inputs.document_starts)
        vectors = vectors + place_vectors(history[_PLACES], table, ids.shape[1]).to(vectors)
    if model.config.place_attention:
        added, own, adjust = model.num_attention(inputs._replace(vectors=None), lengths, earlier, model.spellings)
        vectors, history = added if vectors is None else vectors + added.to(vectors), history | own
    return inputs._replace(vectors=vectors, history=history, adjust=adjust)


@eager
def project(model: Any, layout: Layout, states: Tensor, history: History) -> Projected:
    """proj(h) for each number, from a pass's `states` (B, T, H) and `history`."""
    before = {name: layout.before_each(each) for name, each in history.items()}
    projected: Projected = model.num_projection(layout.before_each(states), before)
    return projected
