"""What a loss reads: the labelled positions, and those among them whose label is a number."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import host_copy, upload
from numvalue.errors import NumValueError
from numvalue.losses.reading import read_logits
from numvalue.losses.targets import Targets
from numvalue.losses.vocabulary import Choice, NumberTokens, Vocabulary

_DIGITS = Choice()
_LEAST = -1e30  # for a logit of -inf, which would give NaN where it is multiplied by 0


def divide(total: Tensor, count: Tensor) -> Tensor:
    """`total / count`, and 0 where both are 0."""
    return total / count.where(count > 0, 1)


class Batch:
    """The M labelled positions of a micro-batch, in reading order. Scores are float32 or better.

    Attributes:
        labels, rows, columns: (M,) each label, and its place in the caller's `labels`.
        weights: (M,) the caller's weights for digit terms, or ones.
    """

    def __init__(self, logits: Tensor, targets: Targets, vocabulary: Vocabulary, *, selected: bool = False) -> None:
        """`logits` are (B, T, V), or (1, M, V) if they are `selected` already."""
        if not isinstance(logits, Tensor):
            raise NumValueError(
                f"Pass the logits, not a {type(logits).__name__}. For Trainer, use losses.compute_loss_func."
            )
        if logits.ndim != 3 or (not selected and logits.shape[:2] != targets.shape):
            raise NumValueError(
                f"The logits have shape {tuple(logits.shape)} and the labels {tuple(targets.shape)}. Pass (batch, "
                "tokens, vocabulary) and (batch, tokens), neither flattened nor cut: `shift` aligns them."
            )
        self.targets, self.vocabulary, self.device = targets, vocabulary, logits.device
        self.dtype = torch.promote_types(logits.dtype, torch.float32)
        self.labels, self.rows = targets.ids.to(self.device), targets.rows.to(self.device)
        columns = targets.columns.to(self.device)
        self.columns = columns + targets.shift
        if ((targets.host_ids < 0) | (targets.host_ids >= logits.shape[2])).any():
            raise NumValueError(
                f"A label lies outside the {logits.shape[2]} logits. Use the model's own tokenizer, "
                "and -100 for labels to ignore."
            )
        weights = torch.ones_like(self.labels) if targets.weights is None else targets.weights
        self.weights = weights.to(self.device, self.dtype)
        self.known_labels = self.labels.clamp(max=len(vocabulary) - 1)  #: to look up in the vocabulary's tables
        self.source = logits
        self._places = (
            torch.arange(len(targets), device=self.device) if selected else self.rows * logits.shape[1] + columns
        )
        self._digits: dict[Choice, Digits] = {}

    @cached_property
    def logits(self) -> Tensor:
        """(M, V). Reading them costs a good part of a cross-entropy, so prefer `digits` and `cross_entropy`."""
        return self.source.flatten(0, 1)[self._places].to(self.dtype)

    @cached_property
    def cross_entropy(self) -> Tensor:
        """(M,)"""
        return -read_logits(self.source, self._places, self.labels, self._labelled())[1]

    def digits(self, choice: Choice = _DIGITS) -> "Digits":
        """The positions whose label is a digit."""
        if choice not in self._digits:
            self.prefetch([choice], cross_entropy=False, mass=False)
        return self._digits[choice]

    def prefetch(self, choices: Iterable[Choice], *, cross_entropy: bool, mass: bool) -> None:
        """Read at once all that the terms will ask for, so that it shares one softmax and one gradient."""
        plans = {choice: self._number_positions(choice) for choice in choices}
        count = len(self.labels) if cross_entropy else 0
        places, tokens = [self._places[:count]], [self.labels[:count]]
        for table, positions in plans.values():
            places.append(self._places[positions].repeat_interleave(len(table.ids)))
            tokens.append(table.ids.repeat(len(positions)))
        normalised = self._labelled() if cross_entropy else False
        if mass and plans and not cross_entropy:
            normalised = self._places[torch.cat([positions for _, positions in plans.values()]).unique()]
        read = read_logits(self.source, torch.cat(places), torch.cat(tokens), normalised)
        logits, logs = (each.split([len(part) for part in places]) for each in read)
        if cross_entropy:
            self.cross_entropy = -logs[0]
        for (choice, (table, positions)), own, own_logs in zip(plans.items(), logits[1:], logs[1:], strict=True):
            shape = (len(positions), len(table.ids))
            digits = self._digits[choice] = Digits(self, table, positions, own.view(shape).clamp(min=_LEAST))
            if normalised is not False:
                digits.token_logs = own_logs.view(shape).clamp(min=_LEAST)

    def _labelled(self) -> Tensor | bool:
        """Where the cross-entropy needs a softmax. To copy those rows out pays only if they are few."""
        return self._places if 2 * len(self._places) < self.source.shape[:2].numel() else True

    def _number_positions(self, choice: Choice) -> tuple[NumberTokens, Tensor]:
        table = self.vocabulary.numbers(choice, self.device)
        member = host_copy(table.member)
        if (member[self.source.shape[2] :] >= 0).any():
            raise NumValueError(
                f"The tokenizer has number tokens beyond the {self.source.shape[2]} logits. "
                "Use the model's own tokenizer, or call resize_token_embeddings first."
            )
        return table, upload(np.flatnonzero(member[self.targets.host_ids.clip(max=len(member) - 1)] >= 0), self.device)


class Digits:
    """The N positions whose label is a number token, scored over the K values that such tokens have.

    Attributes:
        positions: (N,) indices into the batch's M positions.
        values: (K,) ascending: 0 to 9 for digits.
        targets: (N,) the labels' values.
        weights: (N,)
    """

    def __init__(self, batch: Batch, table: NumberTokens, positions: Tensor, token_logits: Tensor) -> None:
        self.table, self.positions, self.token_logits = table, positions, token_logits
        self.members = table.member[batch.known_labels[positions]]
        self.slots = table.slots[self.members]  #: (N,) each label's index in `values`
        self.values = table.values.to(batch.dtype)
        self.targets = self.values[self.slots]
        self.weights = batch.weights[positions]
        # Not the batch itself: that cycle would keep the logits alive until the next garbage collection.
        self._source, self._places = batch.source, batch._places[positions]

    @cached_property
    def logits(self) -> Tensor:
        """(N, K). Tokens of one value, such as `7` and `Ġ7`, are merged so that their probabilities add up."""
        return self.merge(self.token_logits)

    @cached_property
    def probabilities(self) -> Tensor:
        """(N, K), among the numbers alone: each row sums to 1."""
        return self.logits.softmax(1)

    @cached_property
    def token_logs(self) -> Tensor:
        """(N, D) log-probabilities in the whole vocabulary, where they were not prefetched."""
        rows = self._source.flatten(0, 1)[self._places].to(self.values.dtype)
        return self.token_logits - rows.logsumexp(1, keepdim=True)

    @property
    def mass(self) -> Tensor:
        """(N,) the probability of all number tokens together, in the whole vocabulary."""
        return self.token_logs.exp().sum(1)

    @property
    def offsets(self) -> Tensor:
        """(N, K): each value less the label's."""
        return self.values - self.targets[:, None]

    @property
    def one_hot(self) -> Tensor:
        """(N, K)"""
        return (torch.arange(len(self.values), device=self.slots.device) == self.slots[:, None]).to(self.values.dtype)

    def mean(self, losses: Tensor) -> Tensor:
        """The weighted mean of `losses` (N,). It is 0, with a gradient, if no position has weight."""
        return divide((self.weights * losses).sum(), self.weights.sum())

    def merge(self, scores: Tensor) -> Tensor:
        """(N, D) to (N, K), by log-sum-exp over the tokens of each value."""
        slots = self.table.slots.expand_as(scores)
        empty = scores.new_zeros(len(scores), len(self.values))
        tops = empty.scatter_reduce(1, slots, scores.detach(), "amax", include_self=False)
        return tops + empty.scatter_add(1, slots, (scores - tops.gather(1, slots)).exp()).log()
