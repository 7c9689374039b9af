"""Batched greedy generation."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel, PreTrainedTokenizerBase

from numvalue import processes
from numvalue.baselines.table import rival_of
from numvalue.console import progress_bar
from numvalue.data.commas import warn_of_examples
from numvalue.data.example import Example, Messages, as_chat, asked
from numvalue.errors import NumValueError
from numvalue.inference.rows import NOT_FINITE, Row, check_limits, context_length, encode, evaluating, padding_id

logger = logging.getLogger(__name__)

_KEPT_SETTINGS = {"_from_model_config", "bos_token_id", "transformers_version", "use_cache"}


class Completion(NamedTuple):
    text: str
    finished: bool  #: False if the budget of tokens ran out first
    ids: list[int]  #: with the token that ended it


class Questions(NamedTuple):
    """Examples that are checked against a model's limits and tokenized, ready to be answered."""

    examples: Sequence[Example]
    rows: list[Row]
    fallback_count: int

    @classmethod
    def of(cls, examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, config: Any) -> "Questions":
        rows = encode(examples, tokenizer, config)
        return cls(examples, rows, check_limits(examples, config, completions=False))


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
    return [each.text for _, each in completed("complete", model, tokenizer, prompts, max_new_tokens, batch_size)]


def completed(
    caller: str, model: Any, tokenizer: Any, prompts: Sequence[str | Messages], max_new_tokens: int, batch_size: int
) -> list[tuple[Row, Completion]]:
    if max_new_tokens < 1:
        raise NumValueError(f"max_new_tokens is {max_new_tokens}. Ask for at least 1.")
    warn_of_examples(examples := asked(prompts, caller))
    questions = Questions.of(examples, tokenizer, model.config)
    budgets = [max_new_tokens] * len(questions.rows)
    completions = generate_all(model, tokenizer, questions, budgets, batch_size, progress=False)
    if cut := sum(not completion.finished for completion in completions):
        logger.warning("%d completion(s) reached max_new_tokens or the model's context, and end there.", cut)
    return list(zip(questions.rows, completions, strict=True))


def fitting_batches(sizes: list[int], budgets: list[int], size: int, context: int | None) -> Iterator[list[int]]:
    """Indices of rows with like budgets. In a batch, the longest prompt and budget together fit the context."""
    batch: list[int] = []
    widest = 0
    for index in sorted(range(len(sizes)), key=lambda index: (budgets[index], sizes[index])):
        if len(batch) == size or (batch and context is not None and widest + budgets[index] > context):
            yield batch
            batch, widest = [], 0
        batch.append(index)
        widest = max(widest, sizes[index])
    if batch:
        yield batch


def greedy_settings(stored: GenerationConfig) -> dict[str, Any]:
    """Arguments that unset whatever a checkpoint's own settings add to greedy decoding."""
    unset = dict.fromkeys(stored.to_diff_dict().keys() - _KEPT_SETTINGS)
    return {**unset, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}


def end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, conversations: list[Row]) -> list[int]:
    """A template may close the assistant's turn with a token that the model's own settings do not name."""
    own = model.generation_config.eos_token_id
    closing = {row.completion[-1] for row in conversations if row.completion} & tokenizer.added_tokens_decoder.keys()
    return sorted({*(own if isinstance(own, list) else [own]), tokenizer.eos_token_id, *closing} - {None})


def chat_end_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """The tokens at which `complete` stops, for another program's loop."""
    rows = []
    with suppress(NumValueError):  # there is no template, or it asks for other turns
        rows = encode([as_chat(Example("Hello?", "Hello."))], tokenizer, model.config)
    return end_tokens(model, tokenizer, rows)


class _Watch:
    """A logits processor that notes NaN, without waiting for the device. `argmax` would take it for a token."""

    spoiled: Any = False

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.spoiled = scores.amax().isnan() | self.spoiled
        return scores


def generate_all(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    questions: Questions,
    budgets: list[int],
    batch_size: int,
    progress: bool,
    sharded: bool = False,
) -> list[Completion]:
    """Each row gets its own budget of new tokens, whatever else is in its batch.

    Processes share out whole batches, so that each row is computed exactly as in one process.
    """
    if batch_size < 1:
        raise NumValueError(f"batch_size is {batch_size}. Make it at least 1.")
    prompts, sizes = [row.prompt for row in questions.rows], [row.prompt_size for row in questions.rows]
    context, pad = context_length(model.config), padding_id(tokenizer)
    if context is not None:
        budgets = [max(1, min(budget, context - size)) for budget, size in zip(budgets, sizes, strict=True)]
    pairs = zip(questions.examples, questions.rows, strict=True)
    ends = end_tokens(model, tokenizer, [row for each, row in pairs if each.turns])
    settings = greedy_settings(model.generation_config) | {"pad_token_id": pad, "eos_token_id": ends or None}

    def decode(ids: list[int]) -> str:
        return str(tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    batches = list(fitting_batches(sizes, budgets, batch_size, context))
    if sharded:
        batches, progress = batches[processes.rank() :: processes.count()], progress and processes.is_main()
    done: dict[int, Completion] = {}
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
                logits_processor=[watch := _Watch()],
                **settings | {"max_new_tokens": budgets[batch[-1]]},
            )
            if watch.spoiled:
                raise NumValueError(NOT_FINITE)
            for index, new in zip(batch, written[:, width:].tolist(), strict=True):
                new = new[: budgets[index]]
                end = next((place for place, token in enumerate(new) if token in ends), None)
                # Decoded with its prompt: alone, a SentencePiece text loses its first space.
                text = decode(prompts[index] + new[:end])[len(decode(prompts[index])) :]
                text = rival.restore(text, questions.examples[index].completion) if rival else text
                done[index] = Completion(text, end is not None, new if end is None else new[: end + 1])
            bar.advance(task, len(batch))
    if sharded:
        done = {index: each for share in processes.gather(done) for index, each in share.items()}
    return [done[index] for index in range(len(prompts))]
