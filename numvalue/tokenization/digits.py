"""One token for each digit."""

from tokenizers import Regex, pre_tokenizers
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from numvalue.tokenization.copies import copy_backend, refuse, with_backend
from numvalue.tokenization.tokenizer import guard_added_tokens

_PROBE = "It is 1234567890, or (-0.25) or 7."


def split_digits(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerFast:
    """A copy of `tokenizer` that writes each digit as a token: `Ġ480` becomes `Ġ4`, `8`, `0`. No id changes."""
    backend = copy_backend(tokenizer)
    # After the tokenizer's own steps, which could otherwise put a word-start marker before every digit.
    own = [] if backend.pre_tokenizer is None else [backend.pre_tokenizer]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*own, pre_tokenizers.Split(Regex("[Ġ▁ ]?[0-9]"), "isolated")])
    split = with_backend(tokenizer, backend)
    before, after = (each.decode(each.encode(_PROBE, add_special_tokens=False)) for each in (tokenizer, split))
    if before != after:
        refuse(
            tokenizer,
            f"with its digits split, {before!r} decodes as {after!r}",
            "Leave it as it is, and give the losses digit_level=False.",
        )
    guard_added_tokens(split)
    return split
