"""From token ids to the numbers that they spell, and from numbers to digit tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from numvalue.errors import NumValueError, shorten
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.places import digit_places
from numvalue.numerals import MARKED_NUMBER, MARKER, STOP, Numeral, marked_numeral


@dataclass(frozen=True)
class NumberDigits:
    """What an encoder reads: N values, exactly. `-12.50` has whole `[1, 2]` and fraction `[5, 0]`.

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


@dataclass(frozen=True)
class Numbers:
    """The N `<num>` tokens of a batch, row by row. The tensors have shape (N,)."""

    rows: Tensor
    starts: Tensor  #: the column of `<num>`
    ends: Tensor  #: one past the column of the number's last token
    has_value: Tensor  #: False for a `<num>` that no number follows
    values: list[Numeral | None]
    places: Tensor | None  #: (3, K), if asked for: `digit_places`, with tokens counted over the flattened batch

    def any_token(self, flags: Tensor) -> Tensor:
        """(N,) whether `flags` (B, T) is set on a number's `<num>` or on one of its own tokens."""
        before = torch.nn.functional.pad(flags.cumsum(1), (1, 0))
        return before[self.rows, self.ends] > before[self.rows, self.starts]


def spelling_table(spellings: Sequence[bytes]) -> Tensor:
    """(V + 1, W) uint8, padded with zeros. The last row stands for padding and for tokens added later."""
    rows = np.array([*spellings, STOP], dtype=bytes)
    return torch.from_numpy(rows.view(np.uint8).reshape(len(rows), -1))


def spelled_texts(table: Tensor) -> list[str]:
    """Each token's row of a `spelling_table`, as text."""
    return [row.decode("latin-1") for row in table[:-1].cpu().numpy().view(f"S{table.shape[1]}")[:, 0]]


class Spelled(NamedTuple):
    """A batch as one byte string."""

    text: bytes
    token_of_byte: np.ndarray  #: counted over rows of `width`, each with one more token at its end
    width: int

    @property
    def unpadded_tokens(self) -> np.ndarray:
        """`token_of_byte`, counted over the batch as it is."""
        return self.token_of_byte - self.token_of_byte // self.width


@torch.compiler.disable
def spell(input_ids: Tensor, mask: Tensor | None, table: Tensor, num_token_id: int | None = None) -> Spelled:
    """For the grammar's own pattern to scan. That costs one copy to the host, and keeps a second parser out."""
    other = len(table) - 1
    ids = input_ids.clamp(max=other)
    if mask is not None:
        ids = ids.masked_fill(mask == 0, other)
    ids = torch.nn.functional.pad(ids, (0, 1), value=other)  # a number ends with its row
    spelled = table[torch.cat([ids.flatten(), ids.new_tensor([num_token_id or 0])]).to(table.device)].cpu().numpy()
    if num_token_id is not None and spelled[-1, 0] != ord(MARKER):
        raise NumValueError(
            "This model has no table of its tokens' digits. Make it with numvalue.attach, or load a whole checkpoint."
        )
    token_of_byte, place = spelled[:-1].nonzero()
    return Spelled(spelled[token_of_byte, place].tobytes(), token_of_byte, ids.shape[1])


@torch.compiler.disable
def read_numbers(
    input_ids: Tensor, attention_mask: Tensor | None, table: Tensor, num_token_id: int, with_places: bool = False
) -> Numbers:
    """Read the number after each `<num>` of `input_ids` (B, T)."""
    spelled = spell(input_ids, attention_mask, table, num_token_id)
    text, token_of_byte, width = spelled
    matches = list(MARKED_NUMBER.finditer(text))
    values = [marked_numeral(match) for match in matches]
    first = token_of_byte[[match.start() for match in matches]]
    last = token_of_byte[[match.end() - 1 for match in matches]]
    found = np.stack([first // width, first % width, last % width + 1, [value is not None for value in values]])
    rows, starts, ends, has_value = torch.from_numpy(found.astype(np.int64)).to(input_ids.device)
    places = None
    if with_places:
        places = torch.from_numpy(digit_places(text, matches, spelled.unpadded_tokens)).to(input_ids.device)
    return Numbers(rows, starts, ends, has_value.bool(), values, places)


def past_limits(values: Iterable[Numeral], config: NumValueConfig) -> dict[Numeral, str | None]:
    """`past_limit` of each. A short number needs no closer look."""
    least = min(filter(None, (config.max_digits, config.max_integer_digits, config.max_fraction_digits)))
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
