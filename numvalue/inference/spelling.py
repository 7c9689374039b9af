"""Text from one token at a time."""

from collections.abc import Sequence
from typing import Any

from transformers import PreTrainedTokenizerBase

from numvalue.errors import NumValueError
from numvalue.tokenization.spelling import token_bytes


def spelled_tokens(tokenizer: PreTrainedTokenizerBase, size: int = 0) -> list[bytes]:
    """For each id, and at least `size` of them, the bytes that it adds to a text. A special token adds none."""
    if not tokenizer.is_fast:
        raise NumValueError(
            "Writing token by token needs a fast tokenizer, which tells each one's bytes. Use such a one."
        )
    known = token_bytes(tokenizer.backend_tokenizer)
    return [known.get(token, b"") for token in range(max(max(known) + 1, size))]


def spacing_tokens(spelled: Sequence[bytes], owed: int, written: list[int], config: Any) -> list[int]:
    """The tokens that may follow those `written`, where the text must go on with `owed` spaces."""
    allowed = [token for token, each in enumerate(spelled) if each and not each[:owed].strip(b" ")]
    num = getattr(config, "num_token_id", -1)  # it stands before a number's one space
    return allowed + [num] * (owed == 1 and num >= 0 and written[-1:] != [num])
