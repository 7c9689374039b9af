"""Batched greedy generation, and a record for each example."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.console import progress_bar
from numvalue.data import Example, read
from numvalue.data.nupa.generator import split_of
from numvalue.data.nupa.tasks import TASKS, select_tasks
from numvalue.errors import NumValueError
from numvalue.eval import report
from numvalue.eval.metrics import score
from numvalue.eval.rows import check_limits, context_length, encode, padding_id
from numvalue.folders import unused
from numvalue.numerals import find_numbers

logger = logging.getLogger(__name__)

_OFFICIAL_SEED = 20222943


class _Completion(NamedTuple):
    text: str
    finished: bool  #: False if the budget of tokens ran out first


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Sequence[Example] | str | os.PathLike[str],
    *,
    tasks: str | Sequence[str] | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    per_length: int | None = None,
    batch_size: int = 64,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> dict[str, Any]:
    """Score any causal LM on examples, or on a file of them, by greedy generation.

    `tasks`, the two lengths and `per_length` (a sample of each task and length) narrow the data. The result
    has what `results.json` has, and `predictions`. With `out`, both are saved in that new folder.
    """
    folder = None if out is None else unused(out)
    offered = read(data) if isinstance(data, str | os.PathLike) else list(data)
    examples = _select(offered, tasks, min_length, max_length, per_length)
    fallback_count = check_limits(examples, model.config, completions=False)
    rows = encode(examples, tokenizer, model.config)
    _warn_of_overlap(examples)
    if folder is not None:
        folder.mkdir(parents=True, exist_ok=True)  # fail now, not after the work

    # Room for twice the answer, so that a cut can never turn a longer text into the right one.
    budgets = [2 * len(row.completion) + 8 for row in rows]
    completions = _generate(model, tokenizer, [row.prompt for row in rows], budgets, batch_size, progress)
    predictions = []
    for example, completion in zip(examples, completions, strict=True):
        prediction, scores = score(example, completion.text)
        predictions.append(
            {
                "prompt": example.prompt,
                "completion": example.completion,
                "task": example.task,
                "length": _length(example),
                "generated": completion.text,
                "finished": completion.finished,
                "prediction": prediction,
                **scores._asdict(),
            }
        )
    results = report.summarize(predictions, items_offered=len(offered), fallback_count=fallback_count)
    if folder is not None:
        report.save(results, folder)
    return results


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str],
    *,
    max_new_tokens: int = 64,
    batch_size: int = 64,
) -> list[str]:
    """What the model writes after each prompt, greedily. Spaces at a prompt's end are left to the model."""
    if isinstance(prompts, str):
        raise NumValueError("complete takes a list of prompts. Put the one prompt into a list.")
    if max_new_tokens < 1:
        raise NumValueError(f"max_new_tokens is {max_new_tokens}. Ask for at least 1.")
    examples = [Example(prompt, "") for prompt in prompts]
    check_limits(examples, model.config, completions=False)
    ids = [row.prompt for row in encode(examples, tokenizer, model.config)]
    completions = _generate(model, tokenizer, ids, [max_new_tokens] * len(ids), batch_size, progress=False)
    if cut := sum(not completion.finished for completion in completions):
        logger.warning("%d completion(s) reached max_new_tokens or the model's context, and end there.", cut)
    return [completion.text for completion in completions]


def _length(example: Example) -> int:
    """The example's own length, or else the most digits in one number of its prompt."""
    if example.length is not None:
        return example.length
    return max((sum(map(str.isdigit, number.text)) for number in find_numbers(example.prompt)), default=0)


def _select(
    examples: list[Example],
    tasks: str | Sequence[str] | None,
    low: int | None,
    high: int | None,
    sample: int | None,
) -> list[Example]:
    chosen = examples
    if tasks is not None:
        labels = {example.task for example in examples} - {None, *TASKS}
        asked = tasks.split(",") if isinstance(tasks, str) else tasks
        nupa = [name for name in asked if name not in labels]
        names = {*asked, *(task.name for task in (select_tasks(nupa) if nupa else []))}
        chosen = [example for example in chosen if example.task in names]
    if low is not None:
        chosen = [example for example in chosen if _length(example) >= low]
    if high is not None:
        chosen = [example for example in chosen if _length(example) <= high]
    if sample is not None:
        cells = defaultdict(list)
        for example in chosen:
            cells[example.task, _length(example)].append(example)
        rng = Random(_OFFICIAL_SEED)
        chosen = [each for cell in cells.values() for each in rng.sample(cell, max(0, min(sample, len(cell))))]
    if not chosen:
        raise NumValueError(f"None of the {len(examples)} examples is left to score. Widen the tasks or the lengths.")
    return chosen


def _warn_of_overlap(examples: Sequence[Example]) -> None:
    short = [each for each in examples if each.task in TASKS and _length(each) <= 2]
    if count := sum(split_of(each.prompt) == "train" for each in short):
        logger.warning(
            "%d items of length 1 or 2 lie in NUPA's training split. So few such prompts exist that a model trained "
            "on NUPA has seen many of them: also score from length 3 on (--min-length 3).",
            count,
        )


def _batches(prompts: list[list[int]], budgets: list[int], size: int, context: int | None) -> Iterator[list[int]]:
    """Indices of rows with like budgets. In a batch, the longest prompt and budget together fit the context."""
    batch: list[int] = []
    widest = 0
    for index in sorted(range(len(prompts)), key=lambda index: (budgets[index], len(prompts[index]))):
        if len(batch) == size or (batch and context is not None and widest + budgets[index] > context):
            yield batch
            batch, widest = [], 0
        batch.append(index)
        widest = max(widest, len(prompts[index]))
    if batch:
        yield batch


def _generate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: list[list[int]],
    budgets: list[int],
    batch_size: int,
    progress: bool,
) -> list[_Completion]:
    """Each row gets its own budget of new tokens, whatever else is in its batch."""
    if batch_size < 1:
        raise NumValueError(f"batch_size is {batch_size}. Make it at least 1.")
    context, pad = context_length(model.config), padding_id(tokenizer)
    if context is not None:
        budgets = [max(1, min(budget, context - len(ids))) for budget, ids in zip(budgets, prompts, strict=True)]
    own = model.generation_config.eos_token_id
    ends = sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id} - {None})

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    done: dict[int, _Completion] = {}
    training = model.training
    model.eval()
    try:
        with progress_bar(show=progress) as bar:
            task = bar.add_task("Answering", total=len(prompts))
            for batch in _batches(prompts, budgets, batch_size, context):
                lengths = torch.tensor([len(prompts[index]) for index in batch])
                width = int(lengths.max())
                ids = torch.tensor([[pad] * (width - len(prompts[index])) + prompts[index] for index in batch])
                written = model.generate(
                    input_ids=ids.to(model.device),
                    attention_mask=(torch.arange(width) >= width - lengths[:, None]).long().to(model.device),
                    max_new_tokens=budgets[batch[-1]],
                    do_sample=False,
                    num_beams=1,
                    repetition_penalty=1.0,
                    pad_token_id=pad,
                    eos_token_id=ends or None,
                )
                for index, new in zip(batch, written[:, width:].tolist(), strict=True):
                    new = new[: budgets[index]]
                    end = next((place for place, token in enumerate(new) if token in ends), None)
                    # Decoded with its prompt: alone, a SentencePiece text loses its first space.
                    text = decode(prompts[index] + new[:end])[len(decode(prompts[index])) :]
                    done[index] = _Completion(text, end is not None)
                bar.advance(task, len(batch))
    finally:
        model.train(training)
    return [done[index] for index in range(len(prompts))]
