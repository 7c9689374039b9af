"""From token ids to the text that they spell, from numbers to digit tensors, and the limits on a number's digits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numvalue.errors import NumValueError, shorten
from numvalue.modeling.configuration import NumValueConfig
from numvalue.numerals import MARKER, STOP, Numeral


@dataclass(frozen=True)
class NumberDigits:
    """What an encoder and a head's loss read: N values, exactly. `-12.50` has whole `[1, 2]` and fraction `[5, 0]`.

    Attributes:
        negative, negative_exponent: (N,) bool.
        whole, fraction, exponent: (N, W) int64 digits from left to right, padded on the right with -1.
            Each has its own W, which is at least 1.
    """

    negative: Tensor
    whole: Tensor
    fraction: Tensor
    negative_exponent: Tensor
    exponent: Tensor

    @classmethod
    def of(cls, numerals: Sequence[Numeral], device: torch.device) -> "NumberDigits":
        def digits(texts: list[str]) -> Tensor:
            width = max([1, *map(len, texts)])
            padded = "".join(text.ljust(width, "/") for text in texts)  # "/" comes just before "0"
            codes = np.frombuffer(padded.encode(), np.uint8).astype(np.int64) - ord("0")
            return torch.from_numpy(codes).view(len(texts), width).to(device)

        return cls(
            torch.tensor([each.negative for each in numerals], dtype=torch.bool, device=device),
            digits([each.whole for each in numerals]),
            digits([each.fraction for each in numerals]),
            torch.tensor([each.negative_exponent for each in numerals], dtype=torch.bool, device=device),
            digits([each.exponent for each in numerals]),
        )

    @property
    def value(self) -> Tensor:
        """(N,) the nearest float64: about 16 digits are exact, and past 1.8e308 it is infinite."""
        whole, fraction, exponent = (
            np.where(digits < 0, 0, digits + ord("0")).astype(np.uint8, order="C").view(f"S{digits.shape[1]}")[:, 0]
            for digits in (part.cpu().numpy() for part in (self.whole, self.fraction, self.exponent))
        )
        sign = np.where(self.negative.cpu().numpy(), b"-0", b"0")
        scale = np.where(self.negative_exponent.cpu().numpy(), b"e-0", b"e0")
        parts: list[Any] = [whole, b".", fraction, scale, exponent]
        texts = reduce(np.char.add, parts, sign)
        return torch.from_numpy(np.fromiter(map(float, texts.tolist()), np.float64)).to(self.whole.device)


def exact_bits(values: np.ndarray) -> Tensor:
    """float64 as int64, for a buffer: casting a model would round one of floats."""
    return torch.from_numpy(values.astype(np.float64).view(np.int64))


def from_bits(bits: Tensor) -> np.ndarray:
    return bits.cpu().numpy().view(np.float64).copy()


def spelling_table(spellings: Sequence[bytes]) -> Tensor:
    """(V + 1, W) uint8, padded with zeros. The last row stands for padding and for tokens added later."""
    rows = np.array([*spellings, STOP], dtype=bytes)
    return torch.from_numpy(rows.view(np.uint8).reshape(len(rows), -1))


def spelled_texts(table: Tensor) -> list[str]:
    """Each token's row of a `spelling_table`, as text."""
    return [row.decode("latin-1") for row in table[:-1].cpu().numpy().view(f"S{table.shape[1]}")[:, 0]]


def spell(input_ids: Tensor, mask: Tensor | None, table: Tensor, num_token_id: int = -1) -> tuple[bytes, np.ndarray]:
    """A batch (B, T) as one text, and for each byte the index of its token in the flattened batch.

    The grammar's own pattern can then scan it. That costs one copy to the host, and keeps a second parser out.
    """
    other = len(table) - 1
    ids = input_ids.clamp(max=other)
    if mask is not None:
        ids = ids.masked_fill(mask == 0, other)
    ids = torch.nn.functional.pad(ids, (0, 1), value=other)  # a number ends with its row
    spelled = table[torch.cat([ids.flatten(), ids.new_tensor([num_token_id])]).to(table.device)].cpu().numpy()
    if spelled[-1, 0] != ord(STOP if num_token_id < 0 else MARKER):
        raise NumValueError(
            "This model has no table of its tokens' digits. Make it with numvalue.attach, or load a whole checkpoint."
        )
    tokens, offsets = spelled[:-1].nonzero()
    return spelled[tokens, offsets].tobytes(), tokens - tokens // ids.shape[1]


def safe_digits(config: NumValueConfig) -> int:
    """A number with no more digits than this is within every limit."""
    return int(min(filter(None, (config.max_digits, config.max_integer_digits, config.max_fraction_digits))))


def past_limits(values: Iterable[Numeral], config: NumValueConfig) -> dict[Numeral, str | None]:
    """`past_limit` of each. A short number needs no closer look."""
    least = safe_digits(config)
    return {
        value: past_limit(value, config) if len(value.whole + value.fraction + value.exponent) > least else None
        for value in values
    }


def past_limit(value: Numeral, config: NumValueConfig) -> str | None:
    """What to tell the user if `value` has more digits than the model reads."""
    for count, kind, option in (
        (len(value.whole), "integer digits", "max_integer_digits"),
        (len(value.fraction), "fraction digits", "max_fraction_digits"),
        (len(value.exponent), "exponent digits", "max_integer_digits"),
        (len(value.whole) + len(value.fraction) + len(value.exponent), "digits", "max_digits"),
    ):
        limit = getattr(config, option)
        if limit is not None and count > limit:
            other_encoder = " or with encoder='gru'" if config.encoder == "mlp" else ""
            return (
                f"{shorten(str(value))} has {count} {kind}, but the {config.encoder} encoder holds {limit}. "
                f"Build the model with {option} >= {count}{other_encoder}, "
                "or set overflow='fallback' to give such numbers one learned vector."
            )
    return None
