"""Which tokens are numbers, and what they are worth."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from numvalue.errors import NumValueError

_NUMBER = re.compile("( ?)([0-9]{1,64})")
_BYTE = re.compile("<0x([0-9A-F]{2})>")
_NAMED = re.compile(r"<.+>|\[unused[0-9]+\]")  # such as <extra_id_5>, whose digits are not text
_GREATEST = 10**15  # its square still fits a float32


class Choice(NamedTuple):
    """The tokens that a loss takes for numbers: single digits, or all strings of digits up to `max_value`."""

    digit_level: bool = True
    max_value: int | None = None


@dataclass(frozen=True)
class NumberTokens:
    """D tokens with K distinct values. `7` and `Ġ7` are two tokens of one value, in two styles."""

    values: Tensor  #: (K,) float64, ascending
    ids: Tensor  #: (D,)
    slots: Tensor  #: (D,) each token's index in `values`
    styles: Tensor  #: (D,) each token's row in `by_style`
    by_style: Tensor  #: (S, K) the token, as an index in `ids`, that writes a value in a style, or -1
    member: Tensor  #: (V + 1,) each token id's index in `ids`, or -1

    def alike(self, members: Tensor) -> Tensor:
        """(N, K): for each of `members` (N,), the token of each value that could stand in its place, or -1."""
        return self.by_style[self.styles[members]].scatter(1, self.slots[members, None], members[:, None])


class Marks(NamedTuple):
    """(V + 1,) each."""

    spaced: Tensor  #: whether a token begins a word
    is_dot: Tensor
    digit_count: Tensor


class Vocabulary:
    """What each token id spells, with a space for a word-start marker. Later ids are read as other text."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = [*texts, ""]
        self._numbers: dict[tuple[Choice, torch.device], NumberTokens] = {}
        self._marks: dict[torch.device, Marks] = {}

    @classmethod
    def of(cls, tokenizer: Any) -> "Vocabulary":
        if not hasattr(tokenizer, "get_vocab"):
            raise NumValueError(f"Expected a tokenizer, not a {type(tokenizer).__name__}. Load one with AutoTokenizer.")
        vocabulary: dict[str, int] = tokenizer.get_vocab()
        word_pieces = all(f"##{digit}" in vocabulary for digit in range(10))  # there, a bare token begins a word
        texts = [""] * (max(vocabulary.values(), default=-1) + 1)
        for token, index in vocabulary.items():
            if byte := _BYTE.fullmatch(token):
                texts[index] = chr(int(byte[1], 16))
            elif _NAMED.fullmatch(token):
                continue
            elif word_pieces:
                texts[index] = token[2:] if token.startswith("##") else f" {token}"
            else:
                texts[index] = f" {token[1:]}" if token.startswith(("Ġ", "▁")) else token
        return cls(texts)

    def __len__(self) -> int:
        return len(self.texts)

    @torch.inference_mode(False)  # the tables outlive the call, and may then meet a backward pass
    def marks(self, device: torch.device) -> Marks:
        if device not in self._marks:
            self._marks[device] = Marks(
                torch.tensor([text.startswith(" ") for text in self.texts], device=device),
                torch.tensor([text == "." for text in self.texts], device=device),
                torch.tensor([len(re.findall("[0-9]", text)) for text in self.texts], device=device),
            )
        return self._marks[device]

    @torch.inference_mode(False)
    def numbers(self, choice: Choice, device: torch.device) -> NumberTokens:
        if (choice, device) not in self._numbers:
            values, *tables = self._tables(choice)
            values = values.float() if device.type == "mps" else values  # which has no float64
            self._numbers[choice, device] = NumberTokens(*(table.to(device) for table in (values, *tables)))
        return self._numbers[choice, device]

    def _tables(self, choice: Choice) -> tuple[Tensor, ...]:
        greatest = 9 if choice.digit_level else min(choice.max_value or _GREATEST, _GREATEST)
        found = {
            index: (match[1], match[2])
            for index, text in enumerate(self.texts)
            if (match := _NUMBER.fullmatch(text))
            and int(match[2]) <= greatest
            and (len(match[2]) == 1 or not choice.digit_level)
        }
        values = sorted({int(digits) for _, digits in found.values()})
        if len(values) < 2:
            raise NumValueError(
                "This tokenizer has no tokens for the digits 0-9, so a digit loss has nothing to compare. "
                "Use one that writes them as 7, Ġ7, ▁7 or ##7. Of the losses, only tfidf needs no digits."
            )
        slot_of = {value: slot for slot, value in enumerate(values)}
        # A style is the space before a token, and the width to which it is padded with zeros.
        style_of = [(space, len(digits) if digits.startswith("0") else 1) for space, digits in found.values()]
        styles = sorted(set(style_of))
        # Where two tokens spell the same, the later wins: byte tokens come first in a vocabulary.
        spelled = {space + digits: member for member, (space, digits) in enumerate(found.values())}
        ids = torch.tensor(list(found))
        return (
            torch.tensor(values, dtype=torch.float64),
            ids,
            torch.tensor([slot_of[int(digits)] for _, digits in found.values()]),
            torch.tensor([styles.index(style) for style in style_of]),
            torch.tensor(
                [[spelled.get(f"{space}{value:0{width}}", -1) for value in values] for space, width in styles]
            ),
            torch.full((len(self),), -1).index_put((ids,), torch.arange(len(ids))),
        )
