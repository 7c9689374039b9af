"""From token ids to the text that they spell, from numbers to digit tensors, and the limits on a number's digits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor

from numvalue.devices import host_copy, refuse_mps, to_host, upload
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
        def digits(texts: list[str]) -> np.ndarray:
            width = max([1, *map(len, texts)])
            padded = "".join(text.ljust(width, "/") for text in texts)  # "/" comes just before "0"
            return (np.frombuffer(padded.encode(), np.uint8).astype(np.int64) - ord("0")).reshape(len(texts), width)

        arrays = {
            name: np.array(parts, bool) if name.startswith("negative") else digits(parts)
            for name in Numeral._fields
            for parts in [[getattr(each, name) for each in numerals]]
        }
        numbers = cls(**{name: upload(each, device) for name, each in arrays.items()})
        vars(numbers)["_on_host"] = arrays
        return numbers

    @cached_property
    def _on_host(self) -> dict[str, np.ndarray]:
        """The attributes as arrays. `of` leaves them here, which saves a wait for the device."""
        return dict(zip(Numeral._fields, to_host([getattr(self, name) for name in Numeral._fields]), strict=True))

    @property
    def value(self) -> Tensor:
        """(N,) the nearest float64: about 16 digits are exact, and past 1.8e308 it is infinite."""
        refuse_mps(self.whole.device, "NumberDigits.value")
        return upload(floats_of(self), self.whole.device)


def floats_of(numbers: NumberDigits) -> np.ndarray:
    """`value`, on the host."""
    host = numbers._on_host
    whole, fraction, exponent = (
        np.where(digits < 0, 0, digits + ord("0")).astype(np.uint8, order="C").view(f"S{digits.shape[1]}")[:, 0]
        for digits in (host["whole"], host["fraction"], host["exponent"])
    )
    sign, scale = np.where(host["negative"], b"-0", b"0"), np.where(host["negative_exponent"], b"e-0", b"e0")
    parts: list[Any] = [whole, b".", fraction, scale, exponent]
    return np.fromiter(map(float, reduce(np.char.add, parts, sign).tolist()), np.float64)


def exact_bits(values: np.ndarray) -> Tensor:
    """float64 as int64, for a buffer: casting a model would round one of floats."""
    return torch.from_numpy(values.astype(np.float64).view(np.int64))


def from_bits(bits: Tensor) -> np.ndarray:
    return host_copy(bits).view(np.float64).copy()


def spelling_table(spellings: Sequence[bytes]) -> Tensor:
    """(V + 1, W) uint8, padded with zeros. The last row stands for padding and for tokens added later."""
    rows = np.array([*spellings, STOP], dtype=bytes)
    return torch.from_numpy(rows.view(np.uint8).reshape(len(rows), -1))


def spelled_texts(table: Tensor) -> list[str]:
    """Each token's row of a `spelling_table`, as text."""
    return [row.decode("latin-1") for row in table[:-1].cpu().numpy().view(f"S{table.shape[1]}")[:, 0]]


def spell(
    ids: np.ndarray, mask: Any, table: Tensor, num_token_id: int = -1, document_starts: np.ndarray | None = None
) -> tuple[bytes, np.ndarray]:
    """A batch (B, T) as one text, and for each byte the index of its token in the flattened batch.

    The grammar's own pattern can then scan it, which keeps a second parser out. A number also ends before each
    token that `document_starts` (B, T) marks.
    """
    spellings, other = host_copy(table), len(table) - 1
    if spellings[num_token_id, 0] != ord(STOP if num_token_id < 0 else MARKER):
        raise NumValueError(
            "This model has no table of its tokens' digits. Make it with numvalue.attach, or load a whole checkpoint."
        )
    padded = np.full((len(ids), ids.shape[1] + 1), other)  # a number ends with its row
    padded[:, :-1] = ids.clip(max=other) if mask is None else np.where(mask == 0, other, ids.clip(max=other))
    spelled = spellings[padded.ravel()]
    if document_starts is not None:
        stops = np.pad(document_starts, ((0, 0), (0, 1))).reshape(-1, 1) * np.uint8(ord(STOP))
        spelled = np.hstack([stops, spelled])
    tokens, offsets = spelled.nonzero()
    return spelled[tokens, offsets].tobytes(), tokens - tokens // padded.shape[1]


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
        (len(value.whole) + len(value.fraction) + len(value.exponent), "digits", "max_digits"),
        (len(value.whole), "integer digits", "max_integer_digits"),
        (len(value.fraction), "fraction digits", "max_fraction_digits"),
        (len(value.exponent), "exponent digits", "max_integer_digits"),
    ):
        limit = getattr(config, option)
        if limit is not None and count > limit:
            other_encoder = " or with encoder='gru'" if option != "max_digits" and config.encoder == "mlp" else ""
            if option == "max_digits" and config.encoder == "mlp":
                option = "encoder='gru' and max_digits"
            return (
                f"{shorten(str(value))} has {count} {kind}, but the {config.encoder} encoder holds {limit}. "
                f"Build the model with {option} >= {count}{other_encoder}, "
                "or set overflow='fallback' to give such numbers one learned vector."
            )
    return None
