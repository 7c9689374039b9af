"""A run on raw text: what it holds out, its blocks, and its score in bits per byte."""

import json
import logging
import math
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from numvalue import processes
from numvalue.data import Example
from numvalue.data.commas import warn_of_series
from numvalue.data.corpus import TEXT, Corpus, Passage, files_of, holds_text, pools, survey
from numvalue.data.files import name_of, paths_of
from numvalue.data.overlap import count_seen
from numvalue.errors import NumValueError
from numvalue.eval.text import PLACE_FILE, PLACE_VERSION, TEXT_FILE, score_text, usual_window
from numvalue.folders import read_json, write_json, writing
from numvalue.inference.documents import Block, Document, pack, tokenized
from numvalue.inference.rows import check_limits, context_length, padding_id
from numvalue.modeling.backbone import packing
from numvalue.training.arguments import TEXT_METRICS, best_metric
from numvalue.training.batch_loss import build_batch_loss
from numvalue.training.models import Pair, build_model
from numvalue.training.recipe import Recipe
from numvalue.training.run_trainer import Job
from numvalue.training.text_blocks import BlockCollator, Place, TextBlocks
from numvalue.training.trainer import Task

logger = logging.getLogger(__name__)

# In characters: the most that is held out, the sample for a vocabulary, and the start of a stream that gives both.
_MOST_HELD, _SAMPLE, _STREAM_START = 1 << 18, 1 << 20, 1 << 23
_PERIODIC_ITEM = 256  # characters
_BATCH_TOKENS, _LEAST_BLOCK = 1 << 14, 64  # for the default size of a block


def trains_on_text(recipe: Recipe) -> bool:
    data = recipe.data
    if data.dataset is not None or data.text_column is not None:
        return True
    kinds = {holds_text(path, data.columns): path for path in paths_of(data.file) if not data.chat}
    if len(kinds) > 1:
        raise NumValueError(
            f"data.file mixes raw text ({kinds[True]}) with prompts and completions ({kinds[False]}). "
            "Name files of one kind, with the same columns."
        )
    return True in kinds


class TextJob(Job):
    """What is held out depends on the text alone, so runs with other seeds or tokenizers can be compared."""

    def __init__(self, recipe: Recipe) -> None:
        _check(recipe)
        data, settings, column = recipe.data, recipe.eval, recipe.data.text_column or TEXT
        self.recipe, self.held_out = recipe, frozenset[str]()
        for path in (*paths_of(data.file), *paths_of(settings.file)):
            files_of(path, quiet=False)
        if data.dataset is None:
            self.corpus = Corpus(data.file or (), column)
            passages: Callable[[], Iterable[Passage]] = self.corpus.passages
        else:
            self.corpus = Corpus(data.dataset.model_dump(exclude_none=True), column)
            passages = _first(self.corpus.passages(), _STREAM_START).copy
        asked = list(Corpus(settings.file or (), column).passages())
        self.test = [each.text for pool in pools(asked, _SAMPLE) for each in pool]
        if settings.file is not None and not self.test:
            raise NumValueError(f"{name_of(settings.file)} has no text. Add some, or name another eval.file.")

        logger.info("Reading %s as raw text.", self.corpus)
        self.characters, empty, sample = survey(passages(), _SAMPLE)
        if not sample:
            raise NumValueError(f"{self.corpus} has no text. Add some.")
        if empty:
            logger.warning("%d document(s) of %s are empty, and are passed over.", empty, self.corpus)
        warn_of_series((f"A sample of {self.corpus}", text) for text in sample)
        warn_of_series((each.origin, each.text) for each in asked)
        self._sample_digest = zlib.crc32("".join(sample).encode())
        if settings.file is None and settings.holdout:
            self.test = _first(sample, min(settings.holdout * self.characters, _MOST_HELD))
            if len(self.test) == len(sample):
                raise NumValueError(
                    f"{self.corpus} is too short to hold some out. Name an eval.file, or set eval.holdout to 0."
                )
            self.held_out, self.characters = frozenset(self.test), self.characters - sum(map(len, self.test))
            logger.info("Holding out %s characters for evaluation.", f"{sum(map(len, self.test)):,}")
        tested = [each.text for each in asked if each.text] or self.test
        self.seen = count_seen(tested, (each.text for each in passages() if each.text not in self.held_out))
        if self.seen:
            logger.warning(
                "%d of the %d passages of %s also stand in the training text, and flatter the score. "
                "Remove the copies, or name other text as eval.file.",
                self.seen,
                len(tested),
                name_of(settings.file) or "the held-out text",
            )
        self._vocabulary_texts = [text for text in sample if text not in self.held_out]
        self.periodic = _first(tested, settings.periodic_items * _PERIODIC_ITEM)

    def build_model(self) -> Pair:
        """A corpus may hold a hash or the digits of pi anywhere, so by default no number ends the run."""
        method = self.recipe.method
        method = method.model_copy(update={"overflow": method.overflow or "fallback"})
        return build_model(self.recipe.model_copy(update={"method": method}), lambda: self._vocabulary_texts)

    def task(self, model: Any, tokenizer: Any, arguments: Any) -> Task:
        self._window = size = _block_size(self.recipe, model, arguments)
        if reason := packing.obstacle(model, size):
            logger.info("Each document gets rows of its own: %s.", reason)
        steps = partial(_documents, tokenizer, model.config), partial(_unpacked if reason else pack, size=size)
        dataset = TextBlocks(self.corpus, self.held_out, *steps, size, arguments)
        passages, blocks = dataset.first_pool()
        filled = sum(len(row.prompt) + len(row.completion) for block in blocks for row in block) / len(blocks) / size
        logger.info("Packing blocks of %d tokens. The first %d are %.1f%% full.", size, len(blocks), 100 * filled)
        if arguments.max_steps < 1:
            rows = len(blocks) * self.characters / sum(len(each.text) for each in passages)
            arguments.max_steps = math.ceil(arguments.num_train_epochs * rows / dataset.rows_per_step)
            logger.info("By those, %g epoch(s) take %d steps.", arguments.num_train_epochs, arguments.max_steps)
        if getattr(model.config, "place_values", False) and not model.config.emitted_places:
            logger.warning("Raw text has no given numbers, so place values are trained only with emitted_places.")
        self._blocks, self.sample = dataset, blocks[:1]

        def evaluate(model: PreTrainedModel) -> dict[str, float]:
            at_once = arguments.per_device_eval_batch_size
            results = score_text(model, tokenizer, [self.periodic], window=size, batch_size=at_once, progress=False)
            found = {name: results[name] for name in TEXT_METRICS if results[name] is not None}
            return {"loss": -results["log_likelihood"] / results["tokens"], **found}

        loss = build_batch_loss(tokenizer, self.recipe.method, arguments.label_smoothing_factor)
        return Task(dataset, BlockCollator(padding_id(tokenizer), packed=not reason), loss, evaluate)

    def save_place(self, checkpoint: Path, step: int) -> None:
        place = self._blocks.place_before(step * self._blocks.rows_per_step)._asdict()
        facts = {"block_size": self._window, "sample": self._sample_digest}
        write_json(checkpoint / PLACE_FILE, {"format_version": PLACE_VERSION, **place, **facts})

    def load_place(self, checkpoint: Path) -> None:
        if (path := checkpoint / PLACE_FILE).exists():
            stored = read_json(path, PLACE_VERSION, "is damaged. Delete it: the run then finds its place anew.")
            if stored.get("sample", self._sample_digest) != self._sample_digest:  # a stream has no hash in run.json
                raise NumValueError(
                    f"{self.corpus} has changed since {checkpoint.parent} was started. Restore it, or start anew with "
                    "another --out and a pinned data.dataset.revision."
                )
            self._blocks.go_to(Place(*(stored[name] for name in Place._fields)))

    def measure(self, model: Any, tokenizer: Any, batch_size: int) -> dict[str, Any]:
        logger.info("Scoring the test text.")
        return score_text(model, tokenizer, [self.test], window=self._window, batch_size=batch_size, progress=True)

    def score(
        self, model: Any, tokenizer: Any, batch_size: int, folder: Path, reached: Iterable[int]
    ) -> dict[str, Any] | None:
        if not self.test:
            return None
        results = self.measure(model, tokenizer, batch_size) | {"seen_in_training": self.seen}
        processes.on_main(lambda: self._save_test(folder))
        return results

    def _save_test(self, folder: Path) -> None:
        with writing(folder / TEXT_FILE) as file:
            file.writelines(json.dumps({TEXT: text}) + "\n" for text in self.test)


def _check(recipe: Recipe) -> None:
    if recipe.method.rival:
        raise NumValueError(f"{recipe.method.name} needs prompts and completions, not raw text. Name such a data.file.")
    if (metric := best_metric(recipe)) not in ("None", "loss", *TEXT_METRICS):
        raise NumValueError(f"Raw text has no {metric}. Set training.metric_for_best_model to bits_per_byte.")
    for path in paths_of(recipe.eval.file):
        if recipe.data.text_column is None and not holds_text(path, recipe.data.columns):
            raise NumValueError(
                f"A run on raw text is scored on raw text, which {path} is not. Name another eval.file. "
                "To score questions afterwards: numvalue eval RUN --data FILE."
            )


def _first(items: Iterable[Any], characters: float) -> list[Any]:
    """Texts or passages, up to the one that reaches that many characters."""
    taken = []
    for item in items:
        taken.append(item)
        characters -= len(item.text if isinstance(item, Passage) else item)
        if characters <= 0:
            break
    return taken


def _block_size(recipe: Recipe, model: PreTrainedModel, arguments: TrainingArguments) -> int:
    size, context = recipe.data.block_size, context_length(model.config)
    if size is None:
        return int(min(usual_window(model), max(_BATCH_TOKENS // arguments.train_batch_size, _LEAST_BLOCK)))
    if context is not None and size > context:
        raise NumValueError(f"data.block_size is {size}, but the model's context holds {context}. Make it no more.")
    return size


def _documents(tokenizer: PreTrainedTokenizerBase, config: Any, passages: list[Passage]) -> list[Document]:
    if getattr(config, "overflow", None) == "error":
        check_limits([Example(each.text, "", origin=each.origin) for each in passages], config, completions=False)
    pairs = zip(passages, tokenized([each.text for each in passages], tokenizer, config), strict=True)
    return [each.ended(tokenizer.eos_token_id) if ends else each for (_, ends, _), each in pairs]


def _unpacked(documents: Iterable[Document], size: int) -> Iterable[Block]:
    """One piece in each block, for a model in which packed documents would see each other."""
    return ([row] for document in documents for block in pack([document], size) for row in block)
