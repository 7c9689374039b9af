"""A new model's tokens for a table: one for each category, and pieces of words for free text."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from numvalue.inference.rows import Row
from numvalue.numerals import DIGITS
from numvalue.tabular.columns.base import END_TOKEN, MISSING_TOKEN, UNKNOWN_TOKEN
from numvalue.tokenization.vocabulary import from_backend

_PIECES = r" ?\p{Ll}+| ?[^ ]"  # only lower-case letters merge, so a code is read nearly by character
_NOT_TEXT = re.compile(r"<[^ >]+>| -?[0-9.]+")
_MOST_TOKENS, _LEAST_COUNT = 8000, 5
_RARE, _ANY_WORD = 20, 0.1  # a token with this count is hidden half of the time; and a word at least this often


def table_tokenizer(marks: Sequence[str], prompts: Sequence[str]) -> PreTrainedTokenizerFast:
    """`marks` are the fields' own tokens."""
    backend = Tokenizer(models.BPE())
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(_PIECES), "isolated"), as_bytes])
    backend.decoder = decoders.ByteLevel()
    options: dict[str, Any] = {"vocab_size": _MOST_TOKENS, "min_frequency": _LEAST_COUNT, "show_progress": False}
    texts = [" ".join(f" -{DIGITS}") * _LEAST_COUNT, *(_NOT_TEXT.sub("", prompt) for prompt in prompts)]
    backend.train_from_iterator(texts, trainers.BpeTrainer(initial_alphabet=as_bytes.alphabet(), **options))
    marks = [MISSING_TOKEN, UNKNOWN_TOKEN, END_TOKEN, *marks]
    backend.add_tokens([AddedToken(mark, normalized=False) for mark in marks])
    return from_backend(backend)


class Hiding(NamedTuple):
    """Training puts `unknown` in the place of each token by its chance. Rare words are then not learned by heart."""

    unknown: int
    chances: torch.Tensor


def hiding(tokenizer: Any, rows: Sequence[Row]) -> Hiding:
    """The rarer a category or a word, the likelier (Kiperwasser and Goldberg, arXiv:1603.04351)."""
    counts = np.bincount(np.fromiter((token for row in rows for token in row.prompt), int), minlength=len(tokenizer))
    texts = tokenizer.backend_tokenizer.decode_batch([[token] for token in range(len(tokenizer))], False)
    category = np.array([bool(re.fullmatch(r"<[0-9]+:[0-9]+>", text)) for text in texts])
    word = np.array([text.strip().isalpha() for text in texts])
    spaced = np.array([text.startswith(" ") for text in texts])  # in a code, each common letter counts
    kept = counts / (counts + np.where(word, _RARE, _RARE / 4)) * (1 - _ANY_WORD * spaced * word)
    return Hiding(tokenizer.convert_tokens_to_ids(UNKNOWN_TOKEN), torch.from_numpy((1 - kept) * (category | word)))
