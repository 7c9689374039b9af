"""Batched greedy generation, and a record for each example."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from operator import call
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.baselines.table import rival_of
from numvalue.console import progress_bar
from numvalue.data import Example
from numvalue.data.example import Messages, asked
from numvalue.data.nupa.generator import split_of
from numvalue.data.nupa.tasks import TASKS
from numvalue.errors import NumValueError
from numvalue.eval import processes, report
from numvalue.eval.metrics import free_form, score
from numvalue.eval.rows import Row, check_limits, context_length, encode, evaluating, padding_id
from numvalue.eval.selection import examples_of, length_of, select
from numvalue.folders import unused

logger = logging.getLogger(__name__)

_WORKING_ROOM = 256  # the least budget for a free-form answer, whose working may be longer than the reference's


class _Completion(NamedTuple):
    text: str
    finished: bool  #: False if the budget of tokens ran out first


class Questions(NamedTuple):
    """Examples that are checked against a model's limits and tokenized, ready to be scored."""

    examples: Sequence[Example]
    rows: list[Row]
    fallback_count: int

    @classmethod
    def of(cls, examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, config: Any) -> "Questions":
        rows = encode(examples, tokenizer, config)
        return cls(examples, rows, check_limits(examples, config, completions=False))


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
    sharded: bool = False,
) -> dict[str, Any]:
    """Score any causal LM on examples, or on a file of them, by greedy generation.

    `tasks`, the two lengths and `per_length` (a sample of each task and length) narrow the data. The result
    has what `results.json` has, and `predictions`. With `out`, both are saved in that new folder.

    With `sharded`, every process of a launch makes this call, answers a share, and gets the whole result.
    """
    with processes.together() if sharded else nullcontext():
        folder = None if out is None else unused(out)
        offered = examples_of(data)
        questions = Questions.of(select(offered, tasks, min_length, max_length, per_length), tokenizer, model.config)
    write = processes.on_main if sharded else call
    if folder is not None:
        write(lambda: folder.mkdir(parents=True, exist_ok=True))  # fail now, not after the work
    results = answer(model, tokenizer, questions, batch_size=batch_size, progress=progress, sharded=sharded)
    results["items_offered"] = len(offered)
    if folder is not None:
        write(lambda: report.save(results, folder))
    return results


def answer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Questions,
    *,
    batch_size: int,
    progress: bool,
    sharded: bool,
) -> dict[str, Any]:
    """The results of `evaluate`, for questions that are ready."""
    examples, rows, fallback_count = questions
    _warn_of_overlap(examples)
    # Room for twice the answer, so that a cut can never turn a longer text into the right one.
    least = [_WORKING_ROOM if free_form(example) else 0 for example in examples]
    budgets = [max(2 * len(row.completion) + 8, room) for row, room in zip(rows, least, strict=True)]
    completions = _generate(model, tokenizer, questions, budgets, batch_size, progress, sharded)
    predictions = []
    for example, completion in zip(examples, completions, strict=True):
        prediction, scores = score(example, completion.text, finished=completion.finished)
        predictions.append(
            {
                "prompt": [turn._asdict() for turn in example.turns] or example.prompt,
                "completion": example.completion,
                "task": example.task,
                "length": length_of(example),
                "generated": completion.text,
                "finished": completion.finished,
                "prediction": prediction,
                **scores._asdict(),
            }
        )
    return report.summarize(predictions, items_offered=len(examples), fallback_count=fallback_count)


def complete(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str | Messages],
    *,
    max_new_tokens: int = 64,
    batch_size: int = 64,
) -> list[str]:
    """What the model writes after each prompt, greedily. Spaces at a prompt's end are left to the model.

    A prompt is a text, or a list of messages for the tokenizer's chat template.
    """
    if max_new_tokens < 1:
        raise NumValueError(f"max_new_tokens is {max_new_tokens}. Ask for at least 1.")
    questions = Questions.of(asked(prompts, "complete"), tokenizer, model.config)
    budgets = [max_new_tokens] * len(questions.rows)
    completions = _generate(model, tokenizer, questions, budgets, batch_size, progress=False)
    if cut := sum(not completion.finished for completion in completions):
        logger.warning("%d completion(s) reached max_new_tokens or the model's context, and end there.", cut)
    return [completion.text for completion in completions]


def _warn_of_overlap(examples: Sequence[Example]) -> None:
    short = [each for each in examples if each.task in TASKS and length_of(each) <= 2]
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
    questions: Questions,
    budgets: list[int],
    batch_size: int,
    progress: bool,
    sharded: bool = False,
) -> list[_Completion]:
    """Each row gets its own budget of new tokens, whatever else is in its batch.

    Processes share out whole batches, so that each row is computed exactly as in one process.
    """
    if batch_size < 1:
        raise NumValueError(f"batch_size is {batch_size}. Make it at least 1.")
    prompts = [row.prompt for row in questions.rows]
    context, pad = context_length(model.config), padding_id(tokenizer)
    if context is not None:
        budgets = [max(1, min(budget, context - len(ids))) for budget, ids in zip(budgets, prompts, strict=True)]
    own = model.generation_config.eos_token_id
    # A template may close the assistant's turn with a token that the model's own settings do not name.
    pairs = zip(questions.examples, questions.rows, strict=True)
    last = {row.completion[-1] for each, row in pairs if each.turns and row.completion}
    closing = last & tokenizer.added_tokens_decoder.keys()
    ends = sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *closing} - {None})

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    batches = list(_batches(prompts, budgets, batch_size, context))
    if sharded:
        batches, progress = batches[processes.rank() :: processes.count()], progress and processes.is_main()
    done: dict[int, _Completion] = {}
    rival = rival_of(model.config)
    with evaluating(model), processes.together() if sharded else nullcontext(), progress_bar(show=progress) as bar:
        task = bar.add_task("Answering", total=sum(map(len, batches)))
        for batch in batches:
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
                text = rival.restore(text, questions.examples[index].completion) if rival else text
                done[index] = _Completion(text, end is not None)
            bar.advance(task, len(batch))
    if sharded:
        done = {index: each for share in processes.gather(done) for index, each in share.items()}
    return [done[index] for index in range(len(prompts))]
