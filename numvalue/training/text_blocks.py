"""Raw text as the rows that a run trains on: an endless stream of packed blocks, and their batches as tensors."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count, islice
from random import Random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info
from transformers import TrainingArguments

from numvalue import processes
from numvalue.data.corpus import Corpus, Passage, pools
from numvalue.errors import NumValueError
from numvalue.inference.documents import Block, Document
from numvalue.losses.targets import IGNORE
from numvalue.training.data import data_seed, global_batch_size

_POOL, _POOL_BLOCKS = 1 << 20, 512  # a pool's characters: the first, or the second times a block's tokens if more


class Place(NamedTuple):
    """Where a pool begins."""

    epoch: int = 0
    pool: int = 0  #: within that epoch
    row: int = 0  #: the blocks of all pools before it


class TextBlocks(Dataset[Block]):
    """The corpus is read in order. Each *pool* of it is tokenized, packed and shuffled by itself.

    Block i depends only on the seed and on i, not on the number of processes. They take turns to pack a pool, and
    pass it on to the others. From a known `Place`, the earlier text is only read over, and not tokenized.
    """

    def __init__(
        self,
        corpus: Corpus,
        held_out: frozenset[str],
        tokenize: Callable[[list[Passage]], list[Document]],
        pack: Callable[[list[Document]], Iterable[Block]],
        block_size: int,
        arguments: TrainingArguments,
    ) -> None:
        self._corpus, self._held_out, self._arguments = corpus, held_out, arguments
        self._tokenize, self._pack = tokenize, pack
        self._first: tuple[list[Passage], list[Document]] = [], []  #: a pool that is tokenized already
        self._pool_size = max(_POOL, _POOL_BLOCKS * block_size)
        self._seed = data_seed(arguments) if arguments.train_sampling_strategy == "random" else None
        self._batch_size = global_batch_size(arguments)
        self.go_to(Place())

    def __len__(self) -> int:
        return int(self._arguments.max_steps * self.rows_per_step)

    @property
    def rows_per_step(self) -> int:
        return int(self._batch_size * self._arguments.gradient_accumulation_steps)

    def __getitem__(self, index: int) -> Block:
        if not 0 <= index < len(self):
            raise IndexError(index)
        first = index - index % self._batch_size  # all processes load the whole batch, and so at the same time
        if first < self._places[0].row:
            self.go_to(Place())
        while self._places[0].row + len(self._blocks) < first + self._batch_size:
            self._load()
            while len(self._places) > 1 and self._places[1].row <= first:
                del self._blocks[: self._places[1].row - self._places[0].row], self._places[0]
        return self._blocks[index - self._places[0].row]

    def go_to(self, place: Place) -> None:
        self._places, self._blocks = [place], list[Block]()  #: the pools in memory, and their blocks
        self._coming: Iterator[tuple[int, int, list[Passage]]] | None = None

    def place_before(self, row: int) -> Place:
        """From where a resumed run gets to that row soonest."""
        return max((place for place in self._places if place.row <= row), default=Place())

    def first_pool(self) -> tuple[list[Passage], list[Block]]:
        """Unshuffled, to estimate a run's length from."""
        passages = next(self._pools(Place()))[2]
        self._first = passages, self._tokenize(passages)
        return passages, list(self._pack(self._first[1]))

    def _load(self) -> None:
        self._coming = self._coming or self._pools(self._places[0])
        if get_worker_info():  # it cannot reach the other processes
            packed = [self._packed(*next(self._coming))]
        else:
            with processes.together():
                own = self._packed(*list(islice(self._coming, processes.count()))[processes.rank()])
            packed = processes.gather(own)
        for epoch, number, blocks in packed:
            if self._blocks:
                self._places.append(Place(epoch, number, self._places[0].row + len(self._blocks)))
            self._blocks += blocks

    def _pools(self, start: Place) -> Iterator[tuple[int, int, list[Passage]]]:
        for epoch in count(start.epoch):
            passages, number = self._corpus.passages(None if self._seed is None else f"{self._seed} {epoch}"), -1
            for number, pool in enumerate(pools(passages, self._pool_size, self._held_out)):
                if (epoch, number) >= start[:2]:
                    yield epoch, number, pool
            if number < 0:
                raise NumValueError(f"{self._corpus} has no text to train on. Add some, or hold less out.")

    def _packed(self, epoch: int, number: int, pool: list[Passage]) -> tuple[int, int, list[Block]]:
        documents = self._first[1] if pool == self._first[0] else self._tokenize(pool)
        if self._seed is None:
            return epoch, number, list(self._pack(documents))
        rng = Random(f"{self._seed} {epoch} {number}")
        blocks = list(self._pack(rng.sample(documents, len(documents))))
        return epoch, number, rng.sample(blocks, len(blocks))


@dataclass(frozen=True)
class BlockCollator:
    """Pads on the right. With `packed`, the positions start again with each piece, and there is no attention mask.

    `[Row([1], [5, 6]), Row([1], [7])]` has ids `[1, 5, 6, 1, 7]`, labels `[-100, 5, 6, -100, 7]` and positions
    `[0, 1, 2, 0, 1]`.
    """

    pad_id: int
    packed: bool

    def __call__(self, blocks: Sequence[Block]) -> dict[str, Tensor]:
        ends = [sum(len(row.prompt) + len(row.completion) for row in block) for block in blocks]
        ids = np.full((len(blocks), max(ends)), self.pad_id, np.int64)
        labels, positions = np.full_like(ids, IGNORE), np.zeros_like(ids)
        for at, block in enumerate(blocks):
            end = 0
            for prompt, completion, *_ in block:
                start, end = end, end + len(prompt) + len(completion)
                ids[at, start:end], positions[at, start:end] = prompt + completion, np.arange(end - start)
                labels[at, start + len(prompt) : end] = completion
            positions[at, end:] = np.arange(ids.shape[1] - end)
        mask = (np.arange(ids.shape[1]) < np.array(ends)[:, None]).astype(np.int64)
        layout = {"position_ids": positions} if self.packed else {"attention_mask": mask}
        return {name: torch.from_numpy(each) for name, each in {"input_ids": ids, "labels": labels, **layout}.items()}
