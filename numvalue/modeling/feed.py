"""The backbone's input: token ids, with our vectors for the numbers."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.modeling.compat import eager
from numvalue.modeling.embedding import Encoded
from numvalue.modeling.heads import Projected
from numvalue.modeling.layout import Layout
from numvalue.modeling.places import place_history, place_vectors


class Feed(NamedTuple):
    ids: Tensor  #: (B, T)
    mask: Tensor | None = None
    positions: Tensor | None = None
    vectors: Tensor | None = None  #: (B, T, E): they replace the embeddings of `<num>`, and add to the others
    num_token_id: int = -1
    place_history: Tensor | None = None  #: of these tokens and all before them, with `emitted_places`

    def with_emitted_places(self, lengths: Tensor, table: Tensor, spellings: Tensor, before: Tensor | None) -> "Feed":
        """Add the emitted digits' place vectors. `lengths` (B, T) is 0 but at an emitted `<num>`."""
        assert self.vectors is not None
        history = place_history(self.ids, lengths, spellings, before)
        added = place_vectors(history, table, self.ids.shape[1]).to(self.vectors)
        return self._replace(vectors=self.vectors + added, place_history=history)


@eager
def build_feed(
    layout: Layout, encoded: Encoded, stand_in: Projected | None = None, before: Tensor | None = None
) -> Feed:
    """Each `<num>` gets f(x), and each given digit its place's vector.

    With a `stand_in`, an emitted number gets its proj(h) and its predicted length instead, so nothing of its true
    value is left. `before` is the place history of the tokens in the cache.
    """
    config, vectors = layout.config, encoded.vectors
    given = layout.given.to(vectors.device)
    if stand_in is not None:
        vectors = torch.where(given[:, None], vectors, stand_in.vectors.to(vectors))
    vectors = layout.spread(vectors)
    feed = Feed(layout.ids, layout.mask, layout.positions, vectors, config.num_token_id)
    if encoded.places is None or layout.places is None:
        return feed
    tokens, owners, places = layout.places.to(vectors.device)
    added = F.embedding(places, encoded.places) * given[owners, None]  # a true place tells how many digits will come
    feed = feed._replace(vectors=vectors.flatten(0, 1).index_add(0, tokens, added.to(vectors)).view_as(vectors))
    if not config.emitted_places:
        return feed
    lengths = (layout.lengths if stand_in is None else stand_in.lengths).to(given.device)
    return feed.with_emitted_places(layout.spread(lengths * ~given), encoded.places, layout.spellings, before)
