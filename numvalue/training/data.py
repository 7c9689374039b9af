"""A run's data: its splits, the rows that each process trains on, and their batches as tensors."""

import logging
import math
import signal
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info
from transformers import TrainingArguments

from numvalue import processes
from numvalue.data import Example, nupa, read
from numvalue.data.example import as_chat, context_of
from numvalue.data.files import name_of
from numvalue.data.nupa.tasks import ALIGNED
from numvalue.errors import NumValueError
from numvalue.eval.hard import Cases
from numvalue.eval.lengths import items_at
from numvalue.eval.selection import length_of
from numvalue.inference.rows import Row
from numvalue.losses.targets import IGNORE
from numvalue.training.recipe import Recipe

logger = logging.getLogger(__name__)

_VOCABULARY_SAMPLE = 10_000
_LONGER_PER_LENGTH, _HARD_PER_KIND = 5, 24
_MOST_EXCLUDED = 100_000  # in a row: the stream then has nothing else left


@dataclass(frozen=True)
class Splits:
    """The examples of a run. They do not depend on its seed, so that runs can be compared."""

    recipe: Recipe
    train: list[Example] | None  #: None for the NUPA stream
    periodic: list[Example]
    test: list[Example]
    seen: int = 0  #: test examples whose prompt is in the training file

    @classmethod
    def of(cls, recipe: Recipe) -> "Splits":
        data, settings = recipe.data, recipe.eval
        columns = {"prompt_column": data.prompt_column, "completion_column": data.completion_column}

        def shaped(examples: list[Example]) -> list[Example]:
            return list(map(as_chat, examples)) if recipe.asks_in_chat else examples

        test = None if settings.file is None else shaped(read(settings.file, **columns))
        if data.file is None:
            options = {
                **data.nupa.model_dump(exclude={"task_weights", "hard_share"}),
                "per_length": settings.per_length,
            }
            periodic = _sample(nupa.generate(split="validation", **options), settings.periodic_items)
            return cls(recipe, None, shaped(periodic), test or shaped(nupa.generate(split=settings.split, **options)))

        train = shaped(read(data.file, **columns))
        if test is None:
            train, test = _hold_out(train, settings.holdout, name_of(data.file))
        prompts = set(map(_key, train))
        if seen := sum(_key(example) in prompts for example in test):
            logger.warning(
                "%d prompts of %s are also in the training file, and flatter the score.", seen, name_of(settings.file)
            )
        return cls(recipe, train, _sample(test, settings.periodic_items), test, seen)

    def trained_lengths(self, reached: Iterable[int]) -> list[int]:
        options = self.recipe.data.nupa
        if self.train is None:
            return list(range(options.min_length, options.max_length + 1))
        return sorted({length_of(self.train[row]) for row in set(reached)})

    def hard(self, longer: Iterable[int]) -> Cases:
        """The hard cases of the stream's tasks, at its greatest length and at the `longer` ones."""
        data, settings, found = self.recipe.data, self.recipe.eval, {}
        options: Any = {"split": settings.split, "per_kind": min(3 * settings.per_length, _HARD_PER_KIND)}
        for length in (data.nupa.max_length, *longer) if self.train is None else ():
            if cases := nupa.hard_cases(length=length, tasks=data.nupa.tasks, **options):
                found[length] = {kind: list(map(as_chat, own)) if data.chat else own for kind, own in cases.items()}
        return found

    def longer(self) -> dict[int, list[Example]]:
        """The stream's tasks at each longer length that the test set lacks."""
        if self.train is not None:
            return {}
        data, settings = self.recipe.data, self.recipe.eval
        count = settings.longer_per_length or min(settings.per_length, _LONGER_PER_LENGTH)
        options = {**data.nupa.model_dump(include={"tasks", "sig"}), "split": settings.split, "per_length": count}
        lengths = set(settings.lengths_beyond(data.nupa.max_length)) - set(map(length_of, self.test))
        drawn = {length: items_at(length, always=ALIGNED, **options) for length in sorted(lengths)}
        return {length: list(map(as_chat, items)) if data.chat else items for length, items in drawn.items() if items}

    def stream(self, seed: str, excluded: frozenset[str]) -> Iterator[Example]:
        """NUPA's training split, less the prompts of an evaluation file."""
        misses = 0
        for example in nupa.stream(seed=seed, **self.recipe.data.nupa.model_dump()):
            misses = misses + 1 if example.prompt in excluded else 0
            if not misses:
                yield as_chat(example) if self.recipe.data.chat else example
            elif misses > _MOST_EXCLUDED:
                raise NumValueError("eval.file holds every prompt of the NUPA stream. Widen data.nupa.")

    def test_prompts(self) -> frozenset[str]:
        return frozenset(map(_key, self.test))

    def vocabulary_texts(self) -> list[str]:
        """Training texts to build a vocabulary from."""
        examples = self.train or islice(self.stream("vocabulary", self.test_prompts()), _VOCABULARY_SAMPLE)
        return [text for example in examples for text in (example.prompt.rstrip(" "), example.completion)]


class StreamedRows(Dataset[Row]):
    """The NUPA stream, drawn block by block as it is read in order.

    Row i depends only on the seed and on i, so a resumed run skips to its place at once. With
    `data.length_pool` above 1, that many batches are sorted by length together, which saves padding.
    `batch_size` is that of all processes together, so their number does not change the rows. They take
    turns to draw a block, and pass it on to the others.
    """

    def __init__(self, splits: Splits, encode: Callable[..., list[Row]], arguments: TrainingArguments) -> None:
        self.splits, self.encode, self.seed = splits, encode, data_seed(arguments)
        self.batch_size = global_batch_size(arguments)
        self.batches = arguments.max_steps * arguments.gradient_accumulation_steps
        self._excluded = splits.test_prompts()
        self._size = splits.recipe.data.length_pool * self.batch_size
        self._blocks: dict[int, list[Row]] = {}

    def __len__(self) -> int:
        return self.batches * self.batch_size

    def __getitem__(self, index: int) -> Row:
        if not 0 <= index < len(self):
            raise IndexError(index)
        number, place = divmod(index, self._size)
        if number not in self._blocks:
            # A DataLoader's worker cannot reach the other processes.
            self._blocks = {number: self._draw(number)} if get_worker_info() else self._draw_in_turns(number)
        return self._blocks[number][place]

    def _draw_in_turns(self, first: int) -> dict[int, list[Row]]:
        own = first + processes.rank()
        with processes.together():
            rows = self._draw(own) if own * self._size < len(self) else []
        return dict(enumerate(processes.gather(rows), first))

    def _draw(self, number: int) -> list[Row]:
        seed = f"{self.seed} {number}"
        rows = self.encode(list(islice(self.splits.stream(seed, self._excluded), self._size)))
        rows.sort(key=lambda row: len(row.prompt) + len(row.completion))
        batches = [rows[start : start + self.batch_size] for start in range(0, self._size, self.batch_size)]
        Random(seed).shuffle(batches)
        return [row for batch in batches for row in batch]


def _key(example: Example) -> str:
    return "\n".join(text.strip() for text in context_of(example))


def _sample(examples: list[Example], count: int) -> list[Example]:
    return Random(0).sample(examples, min(count, len(examples)))


def _hold_out(examples: list[Example], share: float, path: str) -> tuple[list[Example], list[Example]]:
    """Split by prompt, so that the copies of a row stay on one side."""
    prompts = sorted(set(map(_key, examples)))
    held = set(Random(0).sample(prompts, max(1, round(share * len(prompts))) if share else 0))
    if len(held) == len(prompts):
        raise NumValueError(
            f"{path} has too few prompts to hold some out. Name an eval.file, or set eval.holdout to 0."
        )
    test = [example for example in examples if _key(example) in held]
    logger.info("Holding out %d of the %d rows of %s for evaluation.", len(test), len(examples), path)
    return [example for example in examples if _key(example) not in held], test


class Batches:
    """This process's share of each batch, as row indices.

    The batches are those of one process with the batch size of all together. So an epoch's last one is not
    filled up with repeated rows, as accelerate would do, and a share of it may be empty. The order depends
    only on the seed and on `epoch()`.
    """

    def __init__(self, rows: int, arguments: TrainingArguments, *, shuffle: bool, epoch: Callable[[], int]) -> None:
        self._rows, self._arguments, self._epoch = rows, arguments, epoch
        self._shuffle = shuffle and arguments.train_sampling_strategy == "random"
        self._seed, self._size = data_seed(arguments), global_batch_size(arguments)
        self._share = slice(arguments.process_index, None, arguments.world_size)
        self._end = rows - rows % self._size if arguments.dataloader_drop_last else rows
        if not self._end:
            raise NumValueError(f"dataloader_drop_last would drop all {rows} rows. Use a smaller batch.")

    def __len__(self) -> int:
        return len(range(0, self._end, self._size))

    def __iter__(self) -> Iterator[list[int]]:
        order = self._order(self._epoch())
        for start in range(0, self._end, self._size):
            yield list(order[start : start + self._size][self._share])

    @property
    def epoch_steps(self) -> int:
        return math.ceil(len(self) / self._arguments.gradient_accumulation_steps)

    @property
    def last_step(self) -> int:
        steps: int = self._arguments.max_steps
        return steps if steps > 0 else math.ceil(self._arguments.num_train_epochs * self.epoch_steps)

    def reached(self, steps: int) -> Iterator[int]:
        """The rows that all processes train on in the first `steps`, some of them more than once."""
        step_rows = self._arguments.gradient_accumulation_steps * self._size
        for epoch, left in enumerate(range(steps, 0, -self.epoch_steps)):
            yield from (rows := self._order(epoch)[: min(left * step_rows, self._end)])
            if len(rows) == self._rows:
                return

    def _order(self, epoch: int) -> Sequence[int]:
        generator = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(self._rows, generator=generator).tolist() if self._shuffle else range(self._rows)


def data_seed(arguments: TrainingArguments) -> int:
    return int(arguments.seed if arguments.data_seed is None else arguments.data_seed)


def global_batch_size(arguments: TrainingArguments) -> int:
    return int(arguments.train_batch_size * arguments.world_size)


def loader_options(arguments: TrainingArguments) -> dict[str, Any]:
    if not arguments.dataloader_in_order:
        raise ValueError("with dataloader_in_order off, a run could not be resumed. Remove it.")
    names = ("num_workers", "pin_memory", "persistent_workers", "prefetch_factor", "multiprocessing_context")
    return {
        **{name: getattr(arguments, f"dataloader_{name}") for name in names},
        "generator": torch.Generator(),  # or else starting a loader would shift the dropout of later steps
        "worker_init_fn": _ignore_ctrl_c,
    }


def _ignore_ctrl_c(worker: int) -> None:
    """A terminal sends it to the workers too, but the run still needs them for its step."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


@dataclass(frozen=True)
class Collator:
    """Pads on the right, and labels what the model must learn to write: the completion with its `<num>`, and `spoken`.

    `Row([5, 6], [7, 1])`, padded to five tokens, has ids `[5, 6, 7, 1, pad]` and labels `[-100, -100, 7, 1, -100]`.
    No rows give one row of padding without labels, which adds nothing to the loss.
    """

    pad_id: int

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        rows = rows or [Row([self.pad_id] * 2, [])]
        ends = np.array([len(row.prompt) + len(row.completion) for row in rows])
        columns = np.arange(ends.max())
        real = columns < ends[:, None]
        answer = real & (columns >= np.array([len(row.prompt) for row in rows])[:, None])
        for labelled, row in zip(answer, rows, strict=True):
            if row.spoken:
                labelled[list(row.spoken)] = True
        ids = np.full(real.shape, self.pad_id, dtype=np.int64)
        ids[real] = [token for row in rows for token in row.prompt + row.completion]
        return {
            "input_ids": torch.from_numpy(ids),
            "attention_mask": torch.from_numpy(real.astype(np.int64)),
            "labels": torch.from_numpy(np.where(answer, ids, IGNORE)),
        }
