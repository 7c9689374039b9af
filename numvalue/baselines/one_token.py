"""Rivals that write a whole number as one `[NUM]` token.

Our trainer and our scoring carry only token ids. So the rewritten text has each value after its `[NUM]`, as a code of a
fixed number of hexadecimal tokens. The model folds the code into that `[NUM]`, and its backbone never sees one.
"""

import re
import struct
from decimal import Decimal
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from numvalue.baselines.base import Part, Rival, Text, replace_in_numbers
from numvalue.devices import refuse_mps
from numvalue.numerals import find_numbers, plainly

NUM = "[NUM]"
CODE_TOKENS = tuple(f"<x{place:x}>" for place in range(16))
FLOAT_WIDTH = 16

_SIGNED = re.compile("[-−]?[0-9.,]+")  # a mantissa or an exponent
_WRITTEN = re.compile(rf"{re.escape(NUM)}((?:<x[0-9a-f]>)*)")
_SPELL = str.maketrans(dict(zip("0123456789abcdef", CODE_TOKENS, strict=True)))


class OneToken(Rival):
    markers = (NUM, *CODE_TOKENS)
    #: Whether a value is rounded to the reference's decimal places. If not, it is only filled up with zeros.
    rounded: ClassVar[bool] = True

    def code(self, number: str) -> str | None:
        """Hexadecimal, or None for a number that the method cannot hold. That one keeps its digits."""
        raise NotImplementedError

    def value(self, code: str) -> Decimal | None:
        """None for a code that is cut short."""
        raise NotImplementedError

    def prompt(self, text: str) -> str:
        return replace_in_numbers(text, _SIGNED, self._write)

    def restore(self, text: str, reference: str) -> str:
        """A value has no spelling, so it gets as many decimals as the reference's number at its place has."""
        places = (len(each.partition(".")[2]) for each in numbers_of(reference) if self.code(each) is not None)
        return _WRITTEN.sub(lambda match: self._spell(self.value(match[1][2::4]), next(places, None)), text)

    def _write(self, match: re.Match[str]) -> str:
        code = self.code(plainly(match[0]))
        return match[0] if code is None else NUM + code.translate(_SPELL)

    def _spell(self, value: Decimal | None, places: int | None) -> str:
        if value is None or not value.is_finite():
            return "" if value is None else str(value)
        whole, _, decimals = f"{value:zf}".partition(".")
        decimals = decimals.rstrip("0")
        if places is not None and (self.rounded or len(decimals) < places):
            return f"{value:z.{places}f}"
        return f"{whole}.{decimals}" if decimals else whole


class Float64(OneToken):
    """The code is a float64's bits."""

    def holds(self, value: float) -> bool:
        return abs(value) < float("inf")

    def code(self, number: str) -> str | None:
        return struct.pack(">d", float(number)).hex() if self.holds(float(number)) else None

    def value(self, code: str) -> Decimal | None:
        return Decimal(repr(struct.unpack(">d", bytes.fromhex(code))[0])) if len(code) == FLOAT_WIDTH else None


class Head(Part):
    """Codes (N, W) go in through `embed`, and come out of the states (N, H) that predict `[NUM]`."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.num_token_id = config.num_token_id

    def forward(self, text: Text, embedding: nn.Module) -> Tensor:
        token = embedding(text.ids.new_full((1, 1), self.num_token_id))[0]
        where = (text.ids == self.num_token_id).nonzero(as_tuple=True)
        vectors = self.embed(text.codes[where], token)
        return vectors.new_zeros(*text.ids.shape, vectors.shape[-1]).index_put(where, vectors)

    def embed(self, codes: Tensor, token: Tensor) -> Tensor:
        """(N, E), where `token` (1, E) is the embedding of `[NUM]`."""
        raise NotImplementedError

    def loss(self, states: Tensor, codes: Tensor) -> Tensor:
        """(N,) float32, with the method's weight in it."""
        raise NotImplementedError

    def predict(self, states: Tensor) -> Tensor:
        raise NotImplementedError


def numbers_of(text: str) -> list[str]:
    """Each mantissa and each exponent, as `float` and `Decimal` read them."""
    return [plainly(each) for number in find_numbers(text) for each in _SIGNED.findall(number.text)]


def to_floats(codes: Tensor) -> Tensor:
    """(N, 16) to (N,) float64."""
    refuse_mps(codes.device, "This rival")
    return (codes << _shifts(codes)).sum(1).view(torch.float64)


def to_codes(values: Tensor) -> Tensor:
    """(N,) float64 to (N, 16)."""
    return values.view(torch.int64)[:, None] >> _shifts(values) & 15


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(60, -1, -4, device=like.device)
