"""The backbone's input: token ids, with our vectors for the numbers."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.modeling.compat import eager
from numvalue.modeling.embedding import Encoded
from numvalue.modeling.heads import Projected
from numvalue.modeling.layout import Layout
from numvalue.modeling.place_attention import Placed
from numvalue.modeling.places import place_history, place_vectors
from numvalue.modeling.shortening import Shortening


class Feed(NamedTuple):
    ids: Tensor  #: (B, T)
    mask: Tensor | None = None
    positions: Tensor | None = None
    vectors: Tensor | None = None  #: (B, T, E): they replace the embeddings of `<num>`, and add to the others
    num_token_id: int = -1
    place_history: Tensor | None = None  #: of these tokens and all before them, with `emitted_places`
    placed: Placed | None = None  #: with `place_attention`
    short: Shortening | None = None  #: with `given_digits=False`
    firsts: Tensor | None = None  #: in packed rows, (B, T) bool: where a document begins

    @property
    def marks(self) -> Tensor | None:
        return None if self.placed is None else self.placed.marks

    def shortened(self, backbone: Any) -> "Feed":
        """What the backbone gets under `short`."""
        assert self.short is not None
        ids, vectors = self.short.cut(self.ids), None if self.vectors is None else self.short.cut(self.vectors)
        positions = self.short.positions(self.positions, backbone)
        return Feed(ids, self.short.mask_for(backbone), positions, vectors, self.num_token_id)

    def with_emitted_places(self, lengths: Tensor, table: Tensor, spellings: Tensor, before: Any) -> "Feed":
        """Add the emitted digits' place vectors. `lengths` (B, T) is 0 but at an emitted `<num>`."""
        assert self.vectors is not None
        history = place_history(self.ids, lengths, spellings, before and before.place_history, self.firsts)
        added = place_vectors(history, table, self.ids.shape[1]).to(self.vectors)
        return self._replace(vectors=self.vectors + added, place_history=history)

    def with_place_attention(self, model: Any, tops: Tensor | None, before: Any) -> "Feed":
        """Add the marks, and their vectors. `tops` (B, T) holds each number's at its `<num>`."""
        marks = model.reader.read(self.ids, self.mask, tops, before and before.marks, self.firsts)
        placed, added = model.num_attention(marks, self.ids.shape[1])
        placed = placed._replace(firsts=self.firsts)
        vectors = added if self.vectors is None else self.vectors + added.to(self.vectors)
        return self._replace(vectors=vectors, num_token_id=model.config.num_token_id, placed=placed)


@eager
def shortening(
    layout: Layout, before: Any = None, *, cached: bool, until: np.ndarray | None = None
) -> Shortening | None:
    """None unless the model drops given digits. With `until` (B,), each row also ends after that column."""
    if layout.config.given_digits:
        return None
    dropped = layout.given_digits
    if until is not None:
        dropped = dropped | (np.arange(dropped.shape[1]) > until[:, None])
    return Shortening.of(dropped, layout.host.mask, before, layout.ids.device, cached=cached)


@eager
def build_feed(
    model: Any,
    layout: Layout,
    encoded: Encoded,
    stand_in: Projected | None = None,
    before: Any = None,
    short: Shortening | None = None,
) -> Feed:
    """Each `<num>` gets f(x), and each digit what its place calls for.

    With a `stand_in`, an emitted number gets its proj(h) and its predicted length instead, so nothing of its true
    value is left. `before` is the `DecodingState` of the tokens in the cache.
    """
    config, vectors = layout.config, encoded.vectors
    given = layout.given.to(vectors.device)
    if stand_in is not None:
        vectors = torch.where(given[:, None], vectors, stand_in.vectors.to(vectors))
    vectors = layout.spread(vectors)
    if encoded.places is not None and layout.places is not None:
        tokens, owners, places = layout.places.to(vectors.device)
        added = F.embedding(places, encoded.places) * given[owners, None]  # a true place tells how many digits come
        vectors = vectors.flatten(0, 1).index_add(0, tokens, added.to(vectors)).view_as(vectors)
    mask = layout.mask if layout.firsts is None else None  # with one, transformers would not look for documents
    feed = Feed(layout.ids, mask, layout.positions, vectors, config.num_token_id, short=short, firsts=layout.firsts)
    if config.emitted_places and encoded.places is not None:
        predicted = stand_in and stand_in.lengths
        lengths = (layout.lengths if predicted is None else predicted).to(given.device)
        feed = feed.with_emitted_places(layout.spread(lengths * ~given), encoded.places, layout.spellings, before)
    if config.place_attention:
        tops = layout.tops
        if stand_in is not None and stand_in.tops is not None:
            tops = tops.where(layout.given, stand_in.tops.likeliest().to(tops.device))
        feed = feed.with_place_attention(model, layout.spread(tops), before)
    return feed
