"""What the head needs to know of a vocabulary. It is stored with the weights, so the model needs no tokenizer."""

import re
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

SPECIAL = b"\0\n"  #: the text of a special token, which ends a line and counts as the end of a turn
_GAP = b"\xff"  # between tokens. UTF-8 has no such byte
_OPENS = re.compile(rb" ?(?:-?[0-9].*|-)| ", re.DOTALL)
_GOES_ON = re.compile(rb"[.,]?[0-9]")
_IN_RESULTS = re.compile(rb"[- 0-9.,eE+]+")


def stored_tokens(spelled: Mapping[int, bytes], count: int) -> Tensor:
    """The text of `count` ids as one row of bytes. Those that `spelled` lacks are special."""
    texts = ((spelled.get(index) or SPECIAL).replace(_GAP, b"?") for index in range(count))
    return torch.frombuffer(bytearray(_GAP.join(texts)), dtype=torch.uint8)


class Tokens:
    def __init__(self, stored: Tensor) -> None:
        self.texts = stored.cpu().numpy().tobytes().split(_GAP)
        opening = [index for index, text in enumerate(self.texts) if _OPENS.fullmatch(text)]
        #: The ids that can begin a number, by the space before it, which may be empty.
        self.openers = {space: [at for at in opening if space_of(self.texts[at]) == space] for space in (b"", b" ")}
        self.opening = frozenset(opening)
        self.going_on = [index for index, text in enumerate(self.texts) if _GOES_ON.match(text)]  #: after a digit
        self.ids: dict[bytes, list[int]] = defaultdict(list)  #: by text, of the tokens that a result can hold
        for index, text in enumerate(self.texts):
            if _IN_RESULTS.fullmatch(text):
                self.ids[text].append(index)
        self._longest = max(map(len, self.ids), default=0)

    def text(self, index: int) -> bytes:
        return self.texts[index] if index < len(self.texts) else SPECIAL

    def beginning(self, text: bytes) -> list[int]:
        """The ids with which `text` can begin."""
        return [index for end in range(min(len(text), self._longest)) for index in self.ids.get(text[: end + 1], ())]


def space_of(text: bytes) -> bytes:
    return b" " if text.startswith(b" ") else b""
