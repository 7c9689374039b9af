"""Tell the user when digits lie in tokens that a loss takes for text."""

import logging
from collections.abc import Iterable
from random import Random
from typing import Any

import numpy as np
import torch

from numvalue.devices import host_copy
from numvalue.losses.vocabulary import Choice, Vocabulary

logger = logging.getLogger(__name__)

_NOTE = (
    "%.0f%% of the digits in %s get no digit loss, since they lie in tokens such as %s. Split numbers into single "
    "digits: with numvalue.split_digits(tokenizer) before you tokenize, or with split_digits=True in attach or "
    "under a recipe's method.%s"
)
_WIDER = " Or let longer tokens count, with digit_level=False and max_value=999 in the losses that have them."


def warn_of_missed_digits(ids: np.ndarray, vocabulary: Vocabulary, choices: Iterable[Choice], where: str) -> bool:
    """Warn if one of `choices` misses some of the digits in `ids` (M,), and say whether it did."""
    ids, cpu = ids.clip(max=len(vocabulary) - 1), torch.device("cpu")
    counts = host_copy(vocabulary.marks(cpu).digit_count)[ids]
    for choice in sorted(choices, key=lambda choice: not choice.digit_level):
        missed = counts * (host_copy(vocabulary.numbers(choice, cpu).member)[ids] < 0)
        if missed.any():
            texts = dict.fromkeys(vocabulary.texts[index] for index in ids[missed > 0].tolist())
            examples = ", ".join(map(repr, list(texts)[:3]))
            share = max(100 * float(missed.sum() / counts.sum()), 1)
            logger.warning(_NOTE, share, where, examples, _WIDER if choice.digit_level else "")
            return True
    return False


def warn_of_large_values(vocabulary: Vocabulary, choices: Iterable[Choice]) -> None:
    """A few such tokens make a loss huge or, once it is squashed, blind to all ordinary distances."""
    for choice in choices:
        if choice.max_value is None and (greatest := vocabulary.numbers(choice, torch.device("cpu")).values[-1]) > 9999:
            logger.warning(
                "With digit_level=False, a token worth %d counts as a number, and its distance dwarfs those between "
                "common ones. Set max_value, such as 999.",
                greatest,
            )


def probe(tokenizer: Any, vocabulary: Vocabulary, choices: Iterable[Choice]) -> None:
    """Warn before any data is seen, from how `tokenizer` writes a sample of numbers."""
    rng = Random(0)
    numbers = [str(rng.randrange(10**length)) for length in range(1, 7) for _ in range(10)]
    text = " ".join([*numbers, *(f"{rng.uniform(-99, 99):.2f}" for _ in range(20))])
    try:
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
    except Exception:  # `tokenizers` raises a bare one where a toy vocabulary cannot spell the sample
        return
    warn_of_missed_digits(np.array(ids, np.int64), vocabulary, choices, "a sample of numbers")
