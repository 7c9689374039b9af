"""Change a copy of a tokenizer, so that the change survives saving."""

import copy
from typing import NoReturn

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast

from numvalue.errors import NumValueError

_KEPT_SETTINGS = (
    "chat_template",
    "clean_up_tokenization_spaces",
    "model_input_names",
    "model_max_length",
    "padding_side",
    "response_template",
    "truncation_side",
)


def copy_backend(base: PreTrainedTokenizerBase) -> Tokenizer:
    if not hasattr(base, "backend_tokenizer"):
        refuse(base, "it is not a fast tokenizer", "Load one that has a tokenizer.json.")
    return copy.deepcopy(base.backend_tokenizer)


def with_backend(base: PreTrainedTokenizerBase, backend: Tokenizer) -> PreTrainedTokenizerFast:
    """A tokenizer with the settings of `base`.

    It has the generic class, because those of GPT-2, Llama and Qwen rebuild their backend when they load.
    """
    named = base.special_tokens_map
    extra = [token for token in base.all_special_tokens if token not in named.values()]
    kept = {name: copy.deepcopy(value) for name in _KEPT_SETTINGS if (value := getattr(base, name, None)) is not None}
    return PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=extra, **named, **kept)


def refuse(tokenizer: PreTrainedTokenizerBase, reason: str, remedy: str) -> NoReturn:
    raise NumValueError(f"numvalue cannot use this {type(tokenizer).__name__}: {reason}. {remedy}")
