"""A batch's text as the head needs it, and what a cache must remember of it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numvalue.calculator.reader import Reader, Start
from numvalue.calculator.tokens import Tokens
from numvalue.devices import to_host
from numvalue.errors import NumValueError

_STATE = "calculator_state"


@dataclass
class State:
    """After the tokens so far. It travels on the cache."""

    readers: list[Reader]
    writing: list[dict[int, Any]]  #: for each row, by its next token, the `Writing` that this would go on with
    reads: Tensor | None = None  #: (B, T, width), from `Head.read`
    length: int = 0  #: of the cache, by its own count

    @classmethod
    def of(cls, cache: Any, rows: int, max_digits: int) -> "State":
        state: State | None = getattr(cache, _STATE, None)
        length = 0 if cache is None else int(cache.get_seq_length())
        if state is not None and (state.length, len(state.readers)) == (length, rows):
            return state
        if length:
            raise NumValueError(
                "This cache was cropped, has other rows, or was filled by another model, so the calculator has lost "
                "its numbers. Pass the whole text without the cache."
            )
        return cls([Reader(max_digits) for _ in range(rows)], [{} for _ in range(rows)])

    def leave_on(self, cache: Any) -> None:
        if hasattr(cache, "get_seq_length") and self.reads is not None:
            self.reads, self.length = self.reads.detach(), int(cache.get_seq_length())
            setattr(cache, _STATE, self)


def select_rows(cache: Any, rows: Tensor) -> Any:
    """Keep these rows of a cache, in this order, with our state."""
    cache.reorder_cache(rows)
    state, kept = getattr(cache, _STATE), rows.tolist()
    readers, writing = [state.readers[row].copy() for row in kept], [state.writing[row] for row in kept]
    State(readers, writing, state.reads[rows.to(state.reads.device)]).leave_on(cache)
    return cache


class Scan:
    """Of the new tokens (B, T). Reading them moves the state's readers on."""

    def __init__(
        self, state: State, tokens: Tokens, ids: Tensor, mask: Tensor | None, positions: Tensor | None
    ) -> None:
        count = ids.shape[1]
        packed = positions is not None and positions.ndim == 2 and positions.shape[1] == count > 1
        firsts = positions.eq(0).expand_as(ids) if packed and positions is not None else None
        mask = torch.ones_like(ids) if mask is None else mask[:, -count:]
        self.ids, self.real, anew = to_host([ids, mask, firsts])
        self.cached = 0 if state.reads is None else state.reads.shape[1]  #: the columns before these
        self.starts: dict[tuple[int, int], Start] = {}  #: by row and column
        #: For each token, the column where the result that it may be part of would have started. Else its own.
        self.since = np.tile(np.arange(count), (len(ids), 1))
        for row, own in enumerate(self.ids.tolist()):
            start = -1 if state.writing[row] else None  # in the cache
            for column in np.flatnonzero(self.real[row]).tolist():
                reader = state.readers[row]
                if anew is not None and anew[row, column]:  # a packed document sees no number of the one before
                    reader, start = Reader(reader.max_digits), None
                    state.readers[row] = reader
                if found := reader.read(tokens.text(own[column]), self.cached + column):
                    self.starts[row, column], start = found, column
                elif reader.in_number and start is not None and column - start <= 2 * reader.max_digits + 2:
                    self.since[row, column] = start
                else:
                    start = None

    def needed(self, wanted: list[int], *, last: bool) -> np.ndarray:
        """The positions, counted through B × T, whose backbone logits it takes to mix the `wanted` ones.

        With `last`, also each row's last, from which a cache goes on.
        """
        marked = np.zeros(self.ids.shape, bool)
        marked.flat[wanted] = True
        if last:
            marked[np.arange(len(marked)), -1 - self.real[:, ::-1].argmax(1)] = True
        earliest = np.where(marked, self.since, marked.shape[1])
        reach = np.minimum.accumulate(earliest[:, ::-1], 1)[:, ::-1]
        return np.flatnonzero(reach <= np.arange(marked.shape[1]))
