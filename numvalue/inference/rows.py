"""Examples as token ids, the same for training and for evaluation."""

import logging
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from numvalue.baselines.table import rival_of
from numvalue.data.example import Example, context_of, is_marked, unmarked
from numvalue.errors import NumValueError, explaining, shorten
from numvalue.inference.chat import Chat
from numvalue.losses.targets import IGNORE
from numvalue.modeling.configuration import drops_digits, has_num_token
from numvalue.modeling.numbers.digits import past_limit, safe_digits, spelling_table
from numvalue.modeling.numbers.layout import Layout
from numvalue.numerals import DIGITS, NO_NUM, NUMBER, find_numbers, parse_numeral
from numvalue.tokenization.spelling import reader_spellings
from numvalue.tokenization.tokenizer import rule_version

logger = logging.getLogger(__name__)

NOT_FINITE = (
    "The model's logits are not finite, so its training has diverged, or float16 has overflowed. "
    "Train it again with a lower learning rate, or load it in float32."
)
_SPELLINGS: WeakKeyDictionary[PreTrainedTokenizerBase, torch.Tensor] = WeakKeyDictionary()
_STRAY_MARK = re.compile(f"{NO_NUM}(?! ?{NUMBER})")
_READ_AT_ONCE = 1024  # rows


class Row(NamedTuple):
    prompt: list[int]
    completion: list[int]  #: with the end-of-text token, if the tokenizer has one
    spoken: tuple[int, ...] = ()  #: the places in the prompt that are labelled too: the assistant's earlier turns
    dropped: int = 0  #: the prompt's tokens that `given_digits=False` keeps from the backbone

    @property
    def prompt_size(self) -> int:
        """What the prompt takes of the model's context."""
        return len(self.prompt) - self.dropped

    @property
    def label_count(self) -> int:
        return len(self.completion) + len(self.spoken)


@contextmanager
def evaluating(model: PreTrainedModel) -> Iterator[None]:
    training = model.training
    model.eval()
    try:
        yield
    finally:
        model.train(training)


def context_length(config: PreTrainedConfig) -> int | None:
    length = getattr(config.get_text_config(), "max_position_embeddings", None)
    return length if length and length > 0 else None


def padding_id(tokenizer: PreTrainedTokenizerBase) -> int:
    return next(each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id, 0) if each is not None)


def check_tokenizer(tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
    if has_num_token(config) and config.num_token_id not in tokenizer.encode("1"):
        raise NumValueError(
            "This tokenizer does not write <num>, so the model would see no values. "
            "Pass the tokenizer that attach or load returned."
        )
    if has_num_token(config) and rule_version(tokenizer) != config.grammar_version:
        raise NumValueError("This tokenizer and this model have other versions of the grammar. Pass the model's own.")
    if max(tokenizer.encode("1"), default=0) >= getattr(config.get_text_config(), "vocab_size", math.inf):
        raise NumValueError("This tokenizer writes tokens that the model lacks, such as <num>. Pass the model's own.")


def encode(
    examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig, *, end: bool = True
) -> list[Row]:
    """Tokenize prompt and completion apart, as generation meets them. A row that does not fit is refused.

    Spaces at a prompt's end move to the completion, since `<num>` stands before a number's space.
    With `end`, a completion closes with the end-of-text token.
    """
    if not examples:
        return []
    check_tokenizer(tokenizer, config)
    if marked := next(filter(is_marked, examples), None):
        examples = _with_marks(examples, marked, tokenizer, config)
    texts = list(map(rival.rewritten, examples)) if (rival := rival_of(config)) else examples
    plain = iter(_plain([each for each in texts if not each.turns], tokenizer, end))
    chat = Chat(tokenizer) if any(example.turns for example in examples) else None
    rows = [_conversation(each, chat, end) if chat and each.turns else next(plain) for each in texts]
    if drops_digits(config):
        rows = with_dropped(rows, tokenizer, config)
    limit = context_length(config)
    for example, row in zip(examples, rows, strict=True):
        if not row.prompt:
            raise NumValueError(f"{_place(example)}: the prompt is empty. Give the model some text to continue.")
        if limit is not None and (size := row.prompt_size + len(row.completion)) > limit:
            raise NumValueError(
                f"{_place(example)}: the row has {size} tokens, but the model's context holds {limit}. "
                "Shorten the row, or use a backbone with a larger max_position_embeddings."
            )
    return rows


def _with_marks(
    examples: Sequence[Example], marked: Example, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig
) -> Sequence[Example]:
    """Only the rule for `<num>` knows the mark of a label. A model without that token gets the bare text."""
    for example in examples:
        if any(_STRAY_MARK.search(text) for text in (*context_of(example), example.completion)):
            raise NumValueError(f"{_place(example)}: no number follows {NO_NUM}. Write it as in 'Option {NO_NUM}3'.")
    if not has_num_token(config):
        logger.warning(
            "%s: this model has no <num>, so %s is left out. A digit loss covers labels too.", _place(marked), NO_NUM
        )
        return list(map(unmarked, examples))
    if NO_NUM in tokenizer.decode(tokenizer.encode(NO_NUM)):
        raise NumValueError(
            f"{_place(marked)} has {NO_NUM}, which the rule in this model's tokenizer does not know. "
            "Remove the mark, or attach to the backbone anew."
        )
    return examples


def with_dropped(rows: list[Row], tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> list[Row]:
    """The prompts are read as one text, with a gap after each."""
    if tokenizer not in _SPELLINGS:
        _SPELLINGS[tokenizer] = spelling_table(reader_spellings(tokenizer.backend_tokenizer, config.grammar_version))
    reader, counted = SimpleNamespace(config=config, spellings=_SPELLINGS[tokenizer]), []
    for start in range(0, len(rows), _READ_AT_ONCE):
        some = rows[start : start + _READ_AT_ONCE]
        ids = np.fromiter(chain.from_iterable([*row.prompt, len(reader.spellings)] for row in some), np.int64)
        starts = np.cumsum([0, *(len(row.prompt) + 1 for row in some[:-1])])
        labels = np.full_like(ids, IGNORE)
        labels[[first + place for first, row in zip(starts, some, strict=True) for place in row.spoken]] = 0
        digits = Layout.read(reader, torch.from_numpy(ids)[None], labels=torch.from_numpy(labels)[None]).given_digits
        counts = np.add.reduceat(digits[0], starts, dtype=np.int64).tolist()
        counted += [row._replace(dropped=count) for row, count in zip(some, counts, strict=True)]
    return counted


def _plain(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, end: bool) -> list[Row]:
    if not examples:
        return []
    prompts = [example.prompt.rstrip(" ") for example in examples]
    completions = [each.prompt[len(prompt) :] + each.completion for each, prompt in zip(examples, prompts, strict=True)]
    closing = [tokenizer.eos_token_id] if end and tokenizer.eos_token_id is not None else []
    pairs = zip(_ids(prompts, tokenizer, special=True), _ids(completions, tokenizer, special=False), strict=True)
    return [Row(prompt, completion + closing) for prompt, completion in pairs]


def _conversation(example: Example, chat: Chat, end: bool) -> Row:
    with explaining(f"{_place(example)}:", "", NumValueError):
        return Row(*chat.encode(example, end=end))


def _ids(texts: list[str], tokenizer: PreTrainedTokenizerBase, *, special: bool) -> list[list[int]]:
    """Each distinct text is tokenized once: short answers recur."""
    distinct = list(dict.fromkeys(texts))
    options = {"add_special_tokens": special, "return_attention_mask": False, "verbose": False}
    if type(tokenizer) is PreTrainedTokenizerFast:  # it adds nothing to its backend, which can skip the offsets
        tokenizer(distinct[:1], **options)  # turns off the backend's padding and truncation
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(distinct, add_special_tokens=special)
        encoded = [each.ids for each in encodings]
    else:
        encoded = tokenizer(distinct, **options)["input_ids"]
    ids = dict(zip(distinct, encoded, strict=True))
    return [ids[text] for text in texts]


def check_limits(examples: Sequence[Example], config: PreTrainedConfig, *, completions: bool) -> int:
    """Count the numbers that get the fallback vector. Unless the config allows that, refuse the first."""
    if not has_num_token(config):
        return 0
    least, count = safe_digits(config), 0
    for example in examples:
        for text in (*context_of(example), example.completion if completions else ""):
            for number in find_numbers(text) if sum(map(text.count, DIGITS)) > least else ():
                if problem := past_limit(parse_numeral(number.text), config):
                    if config.overflow == "error":
                        raise NumValueError(f"{_place(example)}: {problem}")
                    count += 1
    return count


def _place(example: Example) -> str:
    return example.origin or f"The prompt {shorten(example.prompt)}"
