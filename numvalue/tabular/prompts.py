"""A table's rows as prompts."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from numvalue.tabular.cells import texts_of, with_numbers
from numvalue.tabular.columns import Column

logger = logging.getLogger(__name__)

MISSING_TOKEN, UNKNOWN_TOKEN, END_TOKEN = "<missing>", "<unknown>", "<end>"
#: In a code such as a SMILES string a digit is a symbol, and must get no `<num>`. These are Unicode's monospace digits.
_AS_SYMBOLS = str.maketrans("0123456789", "".join(map(chr, range(0x1D7F6, 0x1D800))))


class Oddities(NamedTuple):
    """By column, counts of the cells that are unlike those of training."""

    unseen: Counter[str]
    outside: Counter[str]
    missing: Counter[str]

    @classmethod
    def none(cls) -> Self:
        return cls(Counter(), Counter(), Counter())

    def note(self, column: Column, values: np.ndarray, rests: list[str]) -> None:
        for scale, own in zip(column.measurements, values.T, strict=True):
            self.outside[column.name] += int(((own < scale.knots[0]) | (own > scale.knots[-1])).sum())
            self.missing[column.name] += int(np.isnan(own).sum()) * scale.complete
        if column.categories is not None:
            known = {*column.categories, *[""] * bool(column.measurements)}
            self.unseen[column.name] += sum(rest not in known for rest in rests)

    def report(self) -> None:
        kinds = (
            "cell(s) have a category or a text unseen in training",
            "value(s) lie outside the training range",
            "value(s) are missing where no training row's was",
        )
        for kind, counts in zip(kinds, self, strict=True):
            if counts.total():
                where = ", ".join(f"{count} in {name!r}" for name, count in (+counts).most_common())
                logger.warning(
                    "%d %s: %s. Their rows got a prediction, which is less sure.", counts.total(), kind, where
                )


def category_tokens(column: Column, place: int) -> dict[str, str]:
    """`place` is the column's in its table. A single category tells nothing, and has no token."""
    categories = column.categories or ()
    return {each: f"<{place}:{index}>" for index, each in enumerate(categories) if len(categories) > 1}


def text_token(place: int) -> str:
    return f"<{place}>"


def fixed_tokens(columns: Sequence[Column]) -> int:
    """How many tokens stand before the free text of a compact prompt."""
    return sum(len(column.measurements) + bool(category_tokens(column, 0)) for column in columns)


def compact_prompts(columns: Sequence[Column], table: pd.DataFrame, odd: Oddities) -> list[str]:
    """For a new model, as in ` 0.4120<missing><2:0><3>butter, salted<end>`.

    Measurements and categories come first and take one token each, so a token's position tells its column.
    """
    fixed, free = [], []
    for place, (column, (_, cells)) in enumerate(zip(columns, table.items(), strict=True)):
        values, rests = column.read(cells)
        odd.note(column, values, rests)
        fixed += [_spelled(scale.scaled(own)) for scale, own in zip(column.measurements, values.T, strict=True)]
        if column.categories is None:
            free.append([text_token(place) + text for text in _free_texts(column, rests)])
        elif tokens := category_tokens(column, place):
            fixed.append([tokens.get(rest, UNKNOWN_TOKEN) for rest in rests])
    return ["".join(parts) for parts in zip(*fixed, *free, [END_TOKEN] * len(table), strict=True)]


def named_prompts(columns: Sequence[Column], table: pd.DataFrame, odd: Oddities, target: str) -> list[str]:
    """For a pretrained model, which knows words: `power 74 bhp, fuel Diesel, price:`. A missing cell is left out."""
    parts = []
    for column, (_, cells) in zip(columns, table.items(), strict=True):
        odd.note(column, *column.read(cells))
        parts.append([text and _as_text(f"{column.name.replace('_', ' ')} {text}, ") for text in texts_of(cells)])
    return ["".join(row) + _as_text(f"{target.replace('_', ' ')}:") for row in zip(*parts, strict=True)]


def _free_texts(column: Column, rests: list[str]) -> list[str]:
    if (scale := column.in_text) is None:
        return [_as_text(rest).translate(_AS_SYMBOLS) for rest in rests]
    spell = cache(lambda value: _spelled(scale.scaled(np.array([value])))[0] + " ")
    return [with_numbers(_as_text(f" {rest}").lower(), spell) for rest in rests]


def _as_text(cell: str) -> str:
    """So that no cell is taken for a special token."""
    return cell.replace("<", "< ")


def _spelled(values: np.ndarray) -> list[str]:
    return [MISSING_TOKEN if value != value else f" {value:.4f}" for value in values.tolist()]
