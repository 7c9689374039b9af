"""TF-IDF weighted cross-entropy (Li, Larson and Leach, "Rebalancing Token Importance in Language Models")."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from numvalue.losses.base import Term, checked, register
from numvalue.losses.batch import Batch


@register("tfidf")
class TfIdfCrossEntropy(Term):
    """Cross-entropy with each label weighted by tf × idf, scaled to a mean of 1. A row's labels are a document.

    The rows `a a b` and `a c`, as a first batch, weigh 1.280, 1.280, 0.900 and 0.640, 0.900.
    """

    replaces_cross_entropy = True
    choice = None
    frequencies: Tensor  #: (K, V): in how many rows of each of the last K batches a token stands
    documents: Tensor  #: (K,) their rows that have a label
    batches: Tensor  #: how many batches were seen; the next one overwrites the oldest

    @checked
    def __init__(self, *, buffer_size: PositiveInt = 16, tf: Literal["count", "log", "one"] = "count") -> None:
        super().__init__()
        self.buffer_size, self.tf = buffer_size, tf

    def allocate(self, vocabulary_size: int) -> None:
        self.register_buffer("frequencies", torch.zeros(self.buffer_size, vocabulary_size, dtype=torch.int32))
        self.register_buffer("documents", torch.zeros(self.buffer_size, dtype=torch.int32))
        self.register_buffer("batches", torch.zeros(1, dtype=torch.int64))

    def forward(self, batch: Batch) -> Tensor:
        if self not in batch.targets.memo:
            batch.targets.memo[self] = self._weights(batch)
        return (batch.targets.memo[self] * batch.cross_entropy).sum() / max(len(batch.labels), 1)

    def _weights(self, batch: Batch) -> Tensor:
        """(M,) The batch counts as the buffer's newest. Only in training does it stay there."""
        size, labels, home = len(batch.vocabulary), batch.known_labels, self.batches.device
        pairs, pair_of_label, counts = (batch.rows * size + labels).unique(return_inverse=True, return_counts=True)
        frequencies = (pairs % size).bincount(minlength=size).to(home, torch.int32)
        documents = batch.rows.unique_consecutive().numel()
        slot, held = self.batches % self.buffer_size, labels.to(home)
        df = self.frequencies[:, held].index_copy(0, slot, frequencies[None, held]).sum(0).to(batch.device, batch.dtype)
        n = self.documents.index_fill(0, slot, documents).sum().to(batch.device)
        if self.training:
            self.frequencies.index_copy_(0, slot, frequencies[None])
            self.documents.index_fill_(0, slot, documents)
            self.batches += 1

        count = counts[pair_of_label].to(batch.dtype)
        tf = {"count": count, "log": 1 + count.log(), "one": 1}[self.tf]
        weights = tf * (((1 + n) / (1 + df)).log() + 1)
        return weights / weights.mean()
