"""Add the `<num>` rule to a copy of a tokenizer, and check the result."""

import warnings
from functools import partial
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from numvalue.numerals import MARKED_NUMBER, NUM_TOKEN, find_numbers, marked_numeral, parse_numeral
from numvalue.tokenization.copies import copy_backend, refuse, with_backend
from numvalue.tokenization.rule import number_rule, without_rule
from numvalue.tokenization.spelling import reader_spellings

_PROBES = (
    "12 + 345 = 357",
    "x=7, (8) and 9 10 11",
    "It is -0.25, or 1,234.5 or 6.02e23.",
    "a 1234567890123456789 b 3-4\n56",
    "no numbers in mp3 or v1.2",
)
# A tokenizer need not know these characters, but it must not turn them into other values.
_UNICODE_PROBES = ("10² and 3½", "20 − 13 is −7", "a net -$35.10", "or −€4")


def has_number_rule(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether `tokenizer` writes the `<num>` token before a number."""
    return NUM_TOKEN in tokenizer.tokenize("1")


def rule_version(tokenizer: PreTrainedTokenizerBase) -> int:
    """The grammar version of a tokenizer that has the rule."""
    return 1 if f"${NUM_TOKEN}" in tokenizer.backend_tokenizer.normalizer.normalize_str("-$1") else 2


def add_number_rule(base: PreTrainedTokenizerBase) -> tuple[PreTrainedTokenizerFast, list[bytes]]:
    """A copy of `base` that writes `<num>` before each number, by today's grammar, and its `reader_spellings`."""
    backend = copy_backend(base)
    if base.split_special_tokens:
        refuse(base, f"it would spell out {NUM_TOKEN}", "Load it with split_special_tokens=False.")

    if not has_number_rule(base):
        if NUM_TOKEN in base.get_vocab():
            refuse(base, f"it has a {NUM_TOKEN} token already", "Start from a tokenizer without one.")
        backend.add_tokens(_unnormalized(backend))
    backend.normalizer = normalizers.Sequence([*number_rule(), *without_rule(backend.normalizer)])
    backend.add_special_tokens([AddedToken(NUM_TOKEN, normalized=True, special=True)])

    tokenizer = with_backend(base, backend)
    spellings = reader_spellings(tokenizer.backend_tokenizer)
    _check(base, tokenizer, spellings)
    guard_added_tokens(tokenizer)
    return tokenizer, spellings


def guard_added_tokens(tokenizer: PreTrainedTokenizerBase) -> None:
    """Keep the rule out of added tokens that hold a number, such as `<3>`, and out of those that are added later.

    It goes on the instance, since only the generic class is sure to load without numvalue.
    """
    if NUM_TOKEN in tokenizer.added_tokens_encoder and has_number_rule(tokenizer):
        backend = tokenizer.backend_tokenizer
        backend.add_tokens(_unnormalized(backend))
        tokenizer._add_tokens = partial(_add_tokens, tokenizer)


def _add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: list[Any], special_tokens: bool = False) -> int:
    safe = [_as_written(token) if find_numbers(str(token)) else token for token in tokens]
    return int(type(tokenizer)._add_tokens(tokenizer, safe, special_tokens))


def _unnormalized(backend: Tokenizer) -> list[AddedToken]:
    tokens = backend.get_added_tokens_decoder().values()
    return [_as_written(token) for token in tokens if token.normalized and find_numbers(token.content)]


def _as_written(token: str | AddedToken) -> AddedToken:
    """The rule would write `<num>` into a normalized token's own text."""
    kept = ("single_word", "lstrip", "rstrip", "special") if isinstance(token, AddedToken) else ()
    return AddedToken(str(token), normalized=False, **{name: getattr(token, name) for name in kept})


def without_number_rule(base: PreTrainedTokenizerBase) -> tuple[PreTrainedTokenizerFast, list[bytes]]:
    """A plain copy of `base`, and its `reader_spellings`."""
    backend = copy_backend(base)
    if has_number_rule(base):
        warnings.warn(f"This tokenizer writes {NUM_TOKEN}, which num_token=False gives no value.", stacklevel=3)
    return with_backend(base, backend), reader_spellings(backend)


def _check(base: PreTrainedTokenizerBase, tokenizer: PreTrainedTokenizerFast, spellings: list[bytes]) -> None:
    for text in _PROBES + _UNICODE_PROBES:
        base_ids, ids = (each.encode(text, add_special_tokens=False) for each in (base, tokenizer))
        expected, decoded = (tokenizer.decode(each, skip_special_tokens=True) for each in (base_ids, ids))
        if decoded != expected:
            refuse(
                base,
                f"with {NUM_TOKEN} in it, {text!r} decodes as {decoded!r}",
                "This happens when a space is put after every special token. "
                "Load the tokenizer with legacy=False or add_prefix_space=False.",
            )
        if text in _UNICODE_PROBES and base.unk_token_id in base_ids:
            continue
        spelled = b"".join(spellings[index] for index in ids)
        read = [str(marked_numeral(match)) for match in MARKED_NUMBER.finditer(spelled)]
        if read != [str(parse_numeral(number.text)) for number in find_numbers(text)]:
            refuse(
                base,
                f"the numbers of {text!r} would be read as [{', '.join(read)}]",
                "Use a tokenizer that keeps text as it is: no NFKC normalizer, and no lost spaces or digits.",
            )
