"""Where a batch's numbers are, and which of them are given. No other file decides that."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.losses.targets import IGNORE
from numvalue.modeling.compat import eager
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.marks import top_of
from numvalue.modeling.places import PLACES, digit_places
from numvalue.modeling.values import spell
from numvalue.numerals import BARE_NUMBER, MARKED_NUMBER, Numeral, marked_numeral


@dataclass(frozen=True)
class Layout:
    """A batch (B, T) and its N numbers, in reading order. From `rows` on, the tensors have shape (N,)."""

    config: NumValueConfig
    spellings: Tensor  #: each token's text, by which digits are read from ids
    ids: Tensor
    mask: Tensor | None
    positions: Tensor | None
    values: list[Numeral | None]  #: None for a `<num>` that no number follows
    written_tops: list[int]  #: with `place_attention`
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
    ) -> Self:
        """A number is given if the caller offers it and none of its tokens is labelled. A `<num>` alone never is.

        Of `model`, only `config` and `spellings` are used. `readable` (B, T) narrows the tokens that are read, so
        that digits which the model writes right after a prompt do not change the prompt's last number.
        """
        config, spellings = model.config, model.spellings
        seen = mask if readable is None else readable if mask is None else readable * mask
        values, tops, places, (rows, starts, ends, found, runs_on) = _find(config, spellings, ids, seen)

        has_value = found.bool()
        labelled = torch.zeros_like(has_value)
        if labels is not None:
            labels_before = F.pad((labels != IGNORE).cumsum(1), (1, 0))
            labelled = labels_before[rows, ends] > labels_before[rows, starts]
        if given_mask is not None:
            offered = given_mask[rows, starts].bool()
        else:
            offered = torch.full_like(has_value, labels is not None)  # labels alone offer all numbers
        given = offered & has_value & ~labelled
        allow_fallback = ~given & ~labelled & (given_mask is not None)
        numbers = (values, tops, places, rows, starts, ends, has_value, runs_on, labelled, given, allow_fallback)
        return cls(config, spellings, ids, mask, positions, *numbers)

    def ending_by(self, prompt_lengths: Tensor) -> Tensor:
        """For scoring whole texts: a `given_mask` without the numbers that run past their row's prompt, (B,)."""
        return self.spread(self.ends <= prompt_lengths[self.rows])

    @cached_property
    def emits(self) -> bool:
        return not self.given.all()

    @cached_property
    def emitted_nums(self) -> Tensor:
        """(B, T) bool, set at the `<num>` of each emitted number."""
        return self.spread(~self.given & self.config.num_token)

    @cached_property
    def given_digits(self) -> Tensor:
        """(B, T) bool: the tokens of the given numbers, but for each `<num>`."""
        edges, given = self.rows.new_zeros(len(self.ids), self.ids.shape[1] + 1), self.given.long()
        edges.index_put_((self.rows, self.starts + 1), given, accumulate=True)
        edges.index_put_((self.rows, self.ends - self.runs_on), -given, accumulate=True)
        return edges.cumsum(1)[:, :-1] > 0

    @cached_property
    def lengths(self) -> Tensor:
        """(N,) the true counts of whole digits, from 1 to `PLACES`."""
        return self.rows.new_tensor([len(value.whole) if value else 1 for value in self.values]).clamp(1, PLACES)

    @cached_property
    def tops(self) -> Tensor:
        """(N,) the true counts of whole digits as they are written, each plus its number's exponent."""
        return self.rows.new_tensor(self.written_tops)

    def spread(self, each: Tensor) -> Tensor:
        """(N, ...) to (B, T, ...): at each number's first token, and zero elsewhere."""
        at = (self.rows.to(each.device), self.starts.to(each.device))
        return each.new_zeros(*self.ids.shape, *each.shape[1:]).index_put(at, each)

    @eager
    def before_each(self, states: Tensor | None) -> Tensor | None:
        """(B, T, H) to (N, H): the state of the last real token before each number, and zero where there is none."""
        if states is None:
            return None
        columns = torch.arange(states.shape[1], device=self.rows.device).expand(states.shape[:2])
        if self.mask is not None:
            columns = columns.masked_fill(self.mask == 0, -1).cummax(1).values
        before = F.pad(columns, (1, 0), value=-1)[self.rows, self.starts].to(states.device)
        return states[self.rows.to(states.device), before].masked_fill((before < 0)[:, None], 0)


def _find(
    config: NumValueConfig, spellings: Tensor, ids: Tensor, mask: Tensor | None
) -> tuple[list[Numeral | None], list[int], Tensor | None, Tensor]:
    """The values, the tops, the places, and (5, N): the rows, starts and ends, `has_value` and `runs_on`."""
    text, tokens = spell(ids, mask, spellings, config.num_token_id)
    matches = list((MARKED_NUMBER if config.num_token else BARE_NUMBER).finditer(text))
    values = [marked_numeral(match) for match in matches]
    begin, end = np.array([match.span() for match in matches], np.int64).reshape(-1, 2).T
    runs_on = tokens[end] == tokens[end - 1]  # a row's text always ends in a STOP
    found = [bool(value) for value in values]
    spans = np.stack([*np.divmod(tokens[begin], ids.shape[1]), tokens[end - 1] % ids.shape[1] + 1, found, runs_on])
    places = torch.from_numpy(digit_places(text, matches, tokens)).to(ids.device) if config.place_values else None
    tops = list(map(top_of, matches, values)) if config.place_attention else []
    return values, tops, places, torch.from_numpy(spans.astype(np.int64)).to(ids.device)
