"""What a rival is: a rewrite of the text, and perhaps weights of its own."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor, nn

from numvalue.data.example import ASSISTANT, Example, Turn, context_of
from numvalue.errors import NumValueError, shorten
from numvalue.numerals import find_numbers


class Text(NamedTuple):
    """A batch as the backbone reads it."""

    ids: Tensor  #: (B, T)
    given: Tensor  #: (B, T) bool, set on a prompt's tokens
    codes: Tensor  #: (B, T, W) int64: at each `[NUM]`, the code of its value


class Part(nn.Module):
    """A rival's own weights."""

    #: For a rival that writes a number as one token: how many places its code has.
    code_width = 0

    def forward(self, text: Text, embedding: nn.Module) -> Tensor:
        """(B, T, E): vectors that replace the embedding of `[NUM]`, and add to that of any other token."""
        raise NotImplementedError


class Rival(BaseModel):
    """A method, with its options as fields. By itself it changes nothing."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    #: Tokens that the rewritten text needs.
    markers: ClassVar[tuple[str, ...]] = ()
    #: Whether each digit must be a token.
    single_digits: ClassVar[bool] = False
    #: Its `Part`, which is built as `part(rival, config)`.
    part: ClassVar[Any] = None

    def fitted(self, texts: Callable[[], Sequence[str]]) -> Self:
        """With the options filled in that depend on the training texts."""
        return self

    def prompt(self, text: str) -> str:
        return text

    def answer(self, text: str) -> str:
        return self.prompt(text)

    def restore(self, text: str, reference: str) -> str:
        """What a model wrote, as ordinary text. `reference` is the right answer, or "" where none is known."""
        return text

    def rewritten(self, example: Example) -> Example:
        for text in (*context_of(example), example.completion):
            for marker in filter(text.__contains__, self.markers):
                raise NumValueError(
                    f"{example.origin or shorten(text)}: the text holds {marker}, which this method keeps for "
                    "marking numbers. Remove it, or choose another method."
                )
        turns = (Turn(role, (self.answer if role == ASSISTANT else self.prompt)(text)) for role, text in example.turns)
        return replace(
            example, prompt=self.prompt(example.prompt), completion=self.answer(example.completion), turns=tuple(turns)
        )


def replace_in_numbers(text: str, pattern: re.Pattern[str], change: Callable[[re.Match[str]], str]) -> str:
    """`pattern.sub`, within the numbers of `text` alone. The minus of `-$5` stays text, before the rewritten 5."""
    parts, end = [], 0
    for number in find_numbers(text, grammar_version=1):
        parts += [text[end : number.start], pattern.sub(change, number.text)]
        end = number.end
    return "".join(parts) + text[end:]
