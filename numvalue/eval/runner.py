"""`evaluate`: answer each example by greedy generation, and score it."""

import logging
import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from operator import call
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue import processes
from numvalue.data import Example
from numvalue.data.nupa.generator import split_of
from numvalue.data.nupa.tasks import TASKS
from numvalue.errors import NumValueError
from numvalue.eval import report
from numvalue.eval.metrics import score
from numvalue.eval.quantities import true_answer
from numvalue.eval.selection import examples_of, length_of, sample_in_order, select
from numvalue.folders import claimed, unused
from numvalue.inference.complete import Questions, generate_all
from numvalue.numerals import NO_NUM

logger = logging.getLogger(__name__)

_WORKING_ROOM = 256  # the least budget for an answer that is a number: the model may first write its working


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    data: Sequence[Example] | str | os.PathLike[str],
    *,
    tasks: str | Sequence[str] | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    per_length: int | None = None,
    limit: int | None = None,
    max_new_tokens: int | None = None,
    batch_size: int = 64,
    out: str | os.PathLike[str] | None = None,
    progress: bool = True,
    sharded: bool = False,
) -> dict[str, Any]:
    """Score any causal LM on examples, or on a file of them, by greedy generation.

    `tasks`, the two lengths, `per_length` (a sample of each task and length) and `limit` (a sample of all) narrow
    the data. `max_new_tokens` is the budget of every answer, which by default follows its reference. The result
    has what `results.json` has, and `predictions`. With `out`, both are saved in that new folder.

    With `sharded`, every process of a launch makes this call, answers a share, and gets the whole result.
    """
    with processes.together() if sharded else nullcontext():
        folder = None if out is None else unused(out)
        offered = examples_of(data)
        for name, value in {"limit": limit, "max_new_tokens": max_new_tokens}.items():
            if value is not None and value < 1:
                raise NumValueError(f"{name} is {value}. Ask for at least 1.")
        chosen = select(offered, tasks, min_length, max_length, per_length)
        questions = Questions.of(sample_in_order(chosen, limit), tokenizer, model.config)
    write = processes.on_main if sharded else call
    with ExitStack() as stack:
        if folder is not None:
            write(lambda: stack.enter_context(claimed(folder)))  # fail now, not after the work
        options: dict[str, Any] = {"batch_size": batch_size, "progress": progress, "sharded": sharded}
        results = answer(model, tokenizer, questions, budget=max_new_tokens, **options)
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
    room: int = 2,
    budget: int | None = None,
) -> dict[str, Any]:
    """The results of `evaluate`, for questions that are ready.

    Without a `budget`, an answer may take `room` times the reference's tokens, and 8 more. With 2, a cut can never
    turn a longer text into the right one.
    """
    examples, rows, fallback_count = questions
    # No model writes the mark of a label. A prompt keeps its own, so that the saved predictions can be asked again.
    examples = [replace(each, completion=each.completion.replace(NO_NUM, "")) for each in examples]
    _warn_of_overlap(examples)
    least = [_WORKING_ROOM if each.task not in TASKS and true_answer(each.completion) else 0 for each in examples]
    budgets = [budget or max(room * len(row.completion) + 8, floor) for row, floor in zip(rows, least, strict=True)]
    completions = generate_all(model, tokenizer, questions, budgets, batch_size, progress, sharded)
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


def _warn_of_overlap(examples: Sequence[Example]) -> None:
    short = [each for each in examples if each.task in TASKS and length_of(each) <= 2]
    if count := sum(split_of(each.prompt) == "train" for each in short):
        logger.warning(
            "%d items of length 1 or 2 lie in NUPA's training split. So few such prompts exist that a model trained "
            "on NUPA has seen many of them: also score from length 3 on (--min-length 3).",
            count,
        )
