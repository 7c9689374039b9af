"""A digit-level vocabulary for training from scratch."""

import json
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from numvalue.numerals import DIGITS, NO_NUM, find_numbers

PAD, EOS = "<pad>", "<eos>"
_PHRASE_SHARE = 0.001  # of the texts: how often a phrase must occur to become one token
_PHRASE_COUNT = 8


def build_tokenizer(texts: Iterable[str], *, vocab_size: int = 2048) -> PreTrainedTokenizerFast:
    """A tokenizer with one token for each digit and for each phrase that recurs between digits.

    Whatever else `texts` hold is covered by byte-pair merges, and any other text by bytes, so nothing is
    unknown. A digit takes the space before it. `vocab_size` is an upper bound, but the 256 bytes, the
    digits and the two special tokens are always there.
    """
    return tokenizer_of([_cut_at_numbers(text.replace(NO_NUM, "")) for text in texts], vocab_size)


def tokenizer_of(texts: list[list[str]], vocab_size: int) -> PreTrainedTokenizerFast:
    """Each text comes as the parts between the places where an added token will stand."""
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    splitter = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(" ?[0-9]"), "isolated"), as_bytes])
    counts = Counter(piece for parts in texts for part in parts for piece, _ in splitter.pre_tokenize_str(part))
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    fixed = [PAD, EOS, *alphabet, *(f"Ġ{digit}" for digit in DIGITS)]
    room = max(vocab_size - len(fixed), 0)
    least = max(_PHRASE_COUNT, _PHRASE_SHARE * len(texts))
    phrases = sorted(
        (piece for piece, count in counts.items() if count >= least and piece not in fixed),
        key=lambda piece: (-counts[piece], piece),
    )[: room // 2]

    for piece in (*fixed, *phrases):
        counts.pop(piece, None)
    learner = Tokenizer(models.BPE())
    trainer = trainers.BpeTrainer(
        vocab_size=len(alphabet) + room - len(phrases),
        initial_alphabet=alphabet,
        min_frequency=_PHRASE_COUNT,
        show_progress=False,
    )
    learner.train_from_iterator(counts.elements(), trainer)
    merges = [tuple(pair) for pair in json.loads(learner.to_str())["model"]["merges"]]

    tokens = dict.fromkeys([*fixed, *phrases, *("".join(pair) for pair in merges)])
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=True))  # whole phrases come first
    backend.pre_tokenizer = splitter
    backend.decoder = decoders.ByteLevel()
    return from_backend(backend)


def from_backend(backend: Tokenizer) -> PreTrainedTokenizerFast:
    names = ["input_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, pad_token=PAD, eos_token=EOS, model_input_names=names)


def _cut_at_numbers(text: str) -> list[str]:
    """The parts of `text` between the places where `<num>` would stand."""
    cuts = [number.start - text.endswith(" ", 0, number.start) for number in find_numbers(text)]
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
