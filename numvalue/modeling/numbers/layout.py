"""Where a batch's numbers are, and which of them are given. No other file decides that."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.devices import to_host, upload
from numvalue.losses.targets import IGNORE, checked_labels
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.numbers.digits import spell
from numvalue.modeling.numbers.place_values import PLACES, digit_places
from numvalue.modeling.workarounds import eager
from numvalue.numerals import BARE_NUMBER, MARKED_NUMBER, WHOLE_GROUP, Numeral, marked_numeral

_EXPONENT_DIGITS = 12  # a longer exponent only has to put its number far away, within int64


class HostLayout(NamedTuple):
    """Arrays of the same names as `Layout`'s tensors. What is planned from these does not wait for the device."""

    ids: np.ndarray
    mask: np.ndarray | None
    labels: np.ndarray | None
    rows: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    runs_on: np.ndarray
    labelled: np.ndarray
    given: np.ndarray
    document_starts: np.ndarray | None  #: in packed rows, (B, T) bool: where a document begins

    def covered(self, chosen: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """(B, T) bool: from after the first token of each `chosen` (N,) number, up to its column in `ends`."""
        edges = np.zeros((len(self.ids), self.ids.shape[1] + 1), np.int64)
        np.add.at(edges, (self.rows, self.starts + 1), chosen.astype(np.int64))
        np.add.at(edges, (self.rows, ends), -chosen.astype(np.int64))
        return edges.cumsum(1)[:, :-1] > 0

    @property
    def in_numbers(self) -> np.ndarray:
        return self.covered(np.ones_like(self.given), self.ends)


@dataclass(frozen=True)
class Layout:
    """A batch (B, T) and its N numbers, in reading order. From `rows` on, the tensors have shape (N,)."""

    config: NumValueConfig
    spellings: Tensor  #: each token's text, by which digits are read from ids
    ids: Tensor
    mask: Tensor | None
    positions: Tensor | None
    host: HostLayout
    values: list[Numeral | None]  #: None for a `<num>` that no number follows
    matches: list[re.Match[bytes]]  #: each number as it is written
    places: Tensor | None  #: (3, K) `digit_places`, with `place_values`
    rows: Tensor
    starts: Tensor  #: the column of the number's first token, which is its `<num>` if the model has that token
    ends: Tensor  #: one past the column of its last token
    has_value: Tensor
    runs_on: Tensor  #: whether its last token holds more than the number, as "5k" does
    labelled: Tensor  #: whether any of its tokens has a label
    given: Tensor  #: every other number is emitted
    allow_fallback: Tensor  #: unmarked and unlabelled, so the model's own: if too long to encode, it raises no error

    @classmethod
    @eager
    def read(
        cls,
        model: Any,
        ids: Tensor,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        labels: Tensor | None = None,
        given_mask: Tensor | None = None,
        readable: Tensor | None = None,
        document_starts: np.ndarray | None = None,
    ) -> Self:
        """A number is given if the caller offers it and none of its tokens is labelled. A `<num>` alone never is.

        Of `model`, only `config` and `spellings` are used. `readable` (B, T) narrows the tokens that are read, so
        that digits which the model writes right after a prompt do not change the prompt's last number.
        """
        config, spellings = model.config, model.spellings
        labels = None if labels is None else checked_labels(labels)
        tokens, real, labelling, offers, readable_ = to_host([ids, mask, labels, given_mask, readable])
        seen = real if readable_ is None else readable_ if real is None else readable_ * real
        spelled = spell(tokens, seen, spellings, config.num_token_id, document_starts)
        values, matches, places, spans = _find(config, *spelled, ids.shape[1])
        rows, starts, ends, has_value, runs_on = spans

        labelled = np.zeros(len(values), bool)
        if labelling is not None:
            labels_before = np.pad((labelling != IGNORE).cumsum(1), ((0, 0), (1, 0)))
            labelled = labels_before[rows, ends] > labels_before[rows, starts]
        offered = labelling is not None if offers is None else offers[rows, starts] != 0  # labels alone offer all
        given = offered & (has_value != 0) & ~labelled
        allow_fallback = ~given & ~labelled & (offers is not None)

        host = HostLayout(tokens, real, labelling, rows, starts, ends, runs_on, labelled, given, document_starts)
        sent = upload(np.stack([rows, starts, ends, has_value, runs_on, labelled, given, allow_fallback]), ids.device)
        sent_places = None if places is None else upload(places, ids.device)
        return cls(
            config, spellings, ids, mask, positions, host, values, matches, sent_places, *sent[:3], *sent[3:].bool()
        )

    def ending_by(self, prompt_lengths: Tensor) -> Tensor:
        """For scoring whole texts: a `given_mask` without the numbers that run past their row's prompt, (B,)."""
        return self.spread(self.ends <= prompt_lengths[self.rows])

    @cached_property
    def document_starts(self) -> Tensor | None:
        return None if self.host.document_starts is None else upload(self.host.document_starts, self.ids.device)

    @cached_property
    def any_emitted(self) -> bool:
        return not self.host.given.all()

    @cached_property
    def emitted_nums(self) -> Tensor:
        """(B, T) bool, set at the `<num>` of each emitted number."""
        return self.spread(~self.given & self.config.num_token)

    @cached_property
    def given_digits(self) -> np.ndarray:
        """(B, T) bool: the tokens of the given numbers, but for each `<num>`."""
        return self.host.covered(self.host.given, self.host.ends - self.host.runs_on)

    @cached_property
    def whole_digits(self) -> Tensor:
        """(N,) the true counts of whole digits, from 1 to `PLACES`."""
        counts = [min(len(value.whole), PLACES) if value else 1 for value in self.values]
        return upload(counts, self.ids.device, np.int64)

    @cached_property
    def lengths(self) -> Tensor:
        """(N,) the true counts of whole digits as they are written, each plus its number's exponent."""
        return upload(list(map(_length, self.matches, self.values)), self.ids.device, np.int64)

    def spread(self, each: Tensor) -> Tensor:
        """(N, ...) to (B, T, ...): at each number's first token, and zero elsewhere."""
        at = (self.rows.to(each.device), self.starts.to(each.device))
        return each.new_zeros(*self.ids.shape, *each.shape[1:]).index_put(at, each)

    def before_each(self, states: Tensor) -> Tensor:
        """(B, T, H) to (N, H): the state of the last real token before each number, and zero at a text's start."""
        before = self._columns_before.to(states.device)
        return states[self.rows.to(states.device), before].masked_fill((before < 0)[:, None], 0)

    @cached_property
    def _columns_before(self) -> Tensor:
        columns = torch.arange(self.ids.shape[1], device=self.rows.device).expand_as(self.ids)
        if self.mask is not None:
            columns = columns.masked_fill(self.mask == 0, -1).cummax(1).values
        before = F.pad(columns, (1, 0), value=-1)[self.rows, self.starts]
        starts = self.document_starts
        return before if starts is None else before.masked_fill(starts[self.rows, self.starts], -1)


def _length(match: re.Match[bytes], value: Numeral | None) -> int:
    if value is None:
        return 1
    exponent = int(value.exponent[:_EXPONENT_DIGITS] or 0) * (-1 if value.negative_exponent else 1)
    return len((match[WHOLE_GROUP] or b"").replace(b",", b"")) + exponent


def _find(config: NumValueConfig, text: bytes, tokens: np.ndarray, width: int) -> tuple[Any, Any, Any, np.ndarray]:
    """From `spell`: the values, the matches, the places, and (5, N) the rows, starts, ends, `has_value`, `runs_on`."""
    matches = list((MARKED_NUMBER if config.num_token else BARE_NUMBER).finditer(text))
    values = [marked_numeral(match) for match in matches]
    begin, end = np.array([match.span() for match in matches], np.int64).reshape(-1, 2).T
    runs_on = tokens[end] == tokens[end - 1]  # a row's text always ends in a STOP
    found = [bool(value) for value in values]
    spans = np.stack([*np.divmod(tokens[begin], width), tokens[end - 1] % width + 1, found, runs_on])
    places = digit_places(text, matches, tokens) if config.place_values else None
    return values, matches, places, spans.astype(np.int64)
