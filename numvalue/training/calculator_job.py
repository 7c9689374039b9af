"""A run that trains a calculator: on made-up text, on the backbone's own, and on the user's if there is some.

Each batch is of one kind, in the order of `_ROUND`:

- *sums*: made-up conversations, whose replies restate a calculation and give its result.
- *notes*: made-up running text, of which only the results are learned.
- *kept*: what the untouched backbone writes after other prompts. The head learns to stay out of it, and an adapter is
  held to the backbone's own probabilities, against forgetting.
- *own*: the rows or the raw text of `data.file`.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numvalue.calculator.loss import Lesson
from numvalue.calculator.made_up import Maker, lines
from numvalue.console import progress_bar
from numvalue.data import Example, read
from numvalue.data.corpus import TEXT, Corpus, pools
from numvalue.data.example import as_chat
from numvalue.errors import NumValueError
from numvalue.inference.complete import Questions, generate_all
from numvalue.inference.documents import pack, start_token, tokenized
from numvalue.inference.rows import Row, context_length, encode, padding_id
from numvalue.losses.targets import Targets
from numvalue.modeling.backbone.inputs import BackboneInputs
from numvalue.modeling.backbone.run import Request, probing, run_backbone
from numvalue.training.arguments import best_metric
from numvalue.training.data import Collator, Splits, data_seed, global_batch_size
from numvalue.training.models import Pair, build_calculator
from numvalue.training.prompt_job import PromptJob, periodic_scores
from numvalue.training.recipe import Recipe
from numvalue.training.text_job import trains_on_text
from numvalue.training.trainer import Task

logger = logging.getLogger(__name__)

SUMS, NOTES, KEPT, OWN = range(4)
_ROUND = (SUMS, SUMS, KEPT, SUMS, OWN, SUMS, KEPT, NOTES, SUMS, SUMS, KEPT, SUMS, OWN)
_HANDICAP = 10.0
_POOL = 16  # batches that are sorted by length together
_REPLY, _PASSAGE, _BLOCK = 16, 64, 256  # tokens of a kept reply, of a kept passage, and of a row of raw text
_AT_ONCE = 64


class _Item(NamedTuple):
    row: Row
    kind: int


class CalculatorJob(PromptJob):
    """It is scored on the user's held-out prompts, or else on made-up questions in wordings that it never trains on."""

    sample: list[Any]

    def __init__(self, recipe: Recipe) -> None:
        self._passages = list[str]()
        super().__init__(recipe, longer=False)
        metric, ends_with_best = best_metric(recipe), recipe.training.arguments.get("load_best_model_at_end")
        if metric == "loss" or (ends_with_best and metric == "None"):
            raise NumValueError("A calculator's run has no eval_loss. Set training.metric_for_best_model: exact_match.")

    def split(self, recipe: Recipe) -> Splits:
        data, settings = recipe.data, recipe.eval
        if data.dataset is not None:
            raise NumValueError(
                "A calculator's run takes no data.dataset. Save a sample of it, and name it in data.file."
            )
        if trains_on_text(recipe):
            passages = Corpus(data.file or (), data.text_column or TEXT).passages()
            self._passages = [each.text for pool in pools(passages, 1 << 20) for each in pool]
            if not self._passages:
                raise NumValueError(f"{data.file} has no text. Add some.")
        elif data.file is not None:
            return super().split(recipe)
        maker = Maker("test", held_out=True)
        test = [maker.test_item() for _ in range(recipe.method.calculator.test_items)]
        if settings.file is not None:
            test = read(settings.file, prompt_column=data.prompt_column, completion_column=data.completion_column)
        test = list(map(as_chat, test)) if recipe.asks_in_chat else test
        return Splits(recipe, [], test[: settings.periodic_items], test)

    def build_model(self) -> Pair:
        return build_calculator(self.recipe)

    def task(self, model: Any, tokenizer: Any, arguments: Any) -> Task:
        config, size, seed = model.config, global_batch_size(arguments), data_seed(arguments)
        Questions.of(self.splits.test, tokenizer, config)  # a row that does not fit is refused now
        block = min(_BLOCK, context_length(config) or _BLOCK)
        own = encode(self.splits.train or [], tokenizer, config)
        own += [row for rows in pack(tokenized(self._passages, tokenizer), block) for row in rows]
        options = self.recipe.method.calculator
        kinds = [kind for kind in _ROUND if (own if kind == OWN else options.made_up or kind == KEPT)]
        if not own and not options.made_up:
            raise NumValueError("With method.options.made_up off there is nothing to learn. Name a data.file.")
        order = list(islice(cycle(kinds), arguments.max_steps * arguments.gradient_accumulation_steps))
        counts, maker = [order.count(kind) * size for kind in range(4)], Maker(f"train {seed}")
        if own and counts[OWN] < len(own):
            logger.warning(
                "These steps reach %d of the %d rows of your file. Raise --max-steps.", counts[OWN], len(own)
            )
        rows = {
            SUMS: encode([maker.conversation() for _ in range(counts[SUMS])], tokenizer, config),
            NOTES: [_notes(maker, tokenizer) for _ in range(counts[NOTES])],
            KEPT: _kept(model, tokenizer, min(counts[KEPT], options.kept_texts), seed, arguments.device),
            OWN: own,
        }
        batches = {kind: _batches(rows[kind], size, Random(f"{seed} {kind}")) for kind in rows}
        ordered = [_Item(row, kind) for kind in order for row in next(batches[kind])]
        self.sample, collate = ordered[:1], partial(_collate, Collator(padding_id(tokenizer)))
        loss = partial(_loss, options.keep_weight)
        periodic = Questions.of(self.periodic, tokenizer, config)
        return Task(ordered, collate, loss, lambda model: periodic_scores(model, tokenizer, periodic, arguments))

    def score(
        self, model: Any, tokenizer: Any, batch_size: int, folder: Path, reached: Iterable[int]
    ) -> dict[str, Any] | None:
        """It names no trained lengths: the task's rows are mostly made up, and the head copies any length."""
        return super().score(model, tokenizer, batch_size, folder, ())


def _notes(maker: Maker, tokenizer: Any) -> Row:
    text, results = maker.notes()
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
    inside = {at for start, end in results for at in range(start, end)}
    spans = enumerate(encoded["offset_mapping"], 1)
    learned = (at for at, (left, right) in spans if not inside.isdisjoint(range(left, max(right, left + 1))))
    return Row([start_token(tokenizer), *encoded["input_ids"]], [], tuple(learned))


@torch.no_grad()
def _kept(model: Any, tokenizer: Any, count: int, seed: int, device: torch.device) -> list[Row]:
    """Greedy replies to prompts that ask for no sum, and sampled passages. The same seed gives the same ones again."""
    rng, backbone = Random(f"kept {seed}"), model.to(device).backbone
    prompts, openings = (rng.sample(lines(name), len(lines(name))) for name in ("other-prompts", "openings"))
    passages = list(islice(cycle(openings), count // 3))
    examples = [as_chat(Example(text, "")) for text in prompts[: count - len(passages)]]
    asked = Questions.of(examples, tokenizer, backbone.config)
    logger.info("Letting the backbone write %d texts of its own.", len(examples) + len(passages))
    with _untouched(model), torch.random.fork_rng(range(torch.cuda.device_count())), progress_bar() as bar:
        replies = generate_all(backbone, tokenizer, asked, [_REPLY] * len(examples), _AT_ONCE, progress=False)
        rows = [Row(row.prompt, reply.ids) for row, reply in zip(asked.rows, replies, strict=True)]
        torch.manual_seed(seed)
        begun = [[start_token(tokenizer), *tokenizer.encode(text, add_special_tokens=False)] for text in passages]
        for start in bar.track(range(0, len(begun), _AT_ONCE), description="Writing"):
            some, pad = begun[start : start + _AT_ONCE], padding_id(tokenizer)
            width = max(map(len, some))
            ids = torch.tensor([[pad] * (width - len(each)) + each for each in some], device=device)
            mask = ids.new_tensor([[0] * (width - len(each)) + [1] * len(each) for each in some])
            lengths = {"min_new_tokens": _PASSAGE, "max_new_tokens": _PASSAGE, "pad_token_id": pad}
            written = backbone.generate(ids, attention_mask=mask, do_sample=True, top_k=50, temperature=1.0, **lengths)
            rows += [Row(each[:1], each[1:] + new) for each, new in zip(some, written[:, width:].tolist(), strict=True)]
    return rows


def _batches(rows: list[Row], size: int, rng: Random) -> Iterator[list[Row]]:
    """Epoch after epoch. A batch has rows of like length, which need less padding."""
    drawn = (row for _ in cycle([None]) for row in rng.sample(rows, len(rows)))
    pooled = size * max(min(_POOL, len(rows) // size), 1)
    while True:
        pool = sorted(islice(drawn, pooled), key=lambda row: len(row.prompt) + len(row.completion))
        batches = [pool[start : start + size] for start in range(0, pooled, size)]
        yield from rng.sample(batches, len(batches))


def _collate(collator: Collator, items: Sequence[_Item]) -> dict[str, Tensor]:
    return {**collator([each.row for each in items]), "kind": torch.tensor(items[0].kind)}


def _loss(keep_weight: float, model: Any, wrapped: Any, batch: dict[str, Tensor], total: Tensor | None) -> Any:
    kind, text = int(batch["kind"]), {name: each for name, each in batch.items() if name != "kind"}
    lesson = Lesson(_HANDICAP if kind in (SUMS, NOTES) else 0.0)
    if kind == KEPT and model.config.lora:
        inputs = BackboneInputs(text["input_ids"], text["attention_mask"])
        with torch.no_grad(), _untouched(model):
            done = run_backbone(model.backbone, Request(inputs, Targets(text["labels"], shift=True).select))
        lesson = Lesson(teacher=done.output["logits"][0], teacher_weight=keep_weight)
    return wrapped(**text, loss_only=True, num_items_in_batch=total, lesson=lesson)


@contextmanager
def _untouched(model: Any) -> Iterator[None]:
    """The backbone in eval mode, and without its adapter."""
    layers = [each for each in model.backbone.modules() if hasattr(each, "base_layer")]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        with probing(model.backbone):
            yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
