"""Columns of amounts. A cell is some numbers at like places, and a *rest*: `74 bhp` is 74 and the unit `bhp`."""

from collections.abc import Callable, Sequence
from typing import Annotated, Literal, Self

import numpy as np
import pandas as pd
import pydantic

from numvalue.errors import NumValueError, shorten
from numvalue.numerals import CURRENCY_SIGNS
from numvalue.tabular.cells import place_of, plain_numbers, respelled, split
from numvalue.tabular.columns.base import Column, Field, Oddities
from numvalue.tabular.columns.category import Category
from numvalue.tabular.columns.scale import Scale
from numvalue.tabular.columns.text import Text
from numvalue.tabular.marks import DECIMAL_COMMA

MOST_UNITS = 8  #: more rests than these are no units, but words that stand with a number, as in `Boeing 737`
_MOST_NUMBERS = 32
_REMEDY = (
    "Write it so, or leave it empty. A % or currency that a workbook only displays counts once it is saved as CSV. "
    "If the column is an id, fit again without it."
)
_AS_TRUTHS = {"false": "0", "true": "1"}


class Number(Column):
    type: Literal["number"] = "number"
    scales: list[Scale]
    rest: Annotated[Category | Text, pydantic.Field(discriminator="type")]
    units: list[str] | None  #: the only rests that may stand with a number. None allows any

    @classmethod
    def of(
        cls, name: str, cells: pd.Series, texts: list[str], words: Callable[[str, list[str]], Category | Text]
    ) -> Self | None:
        """None unless the cells differ mostly by their numbers. `words` makes the column of the rests."""
        spelled = {text: respelled(text) for text in dict.fromkeys(texts)}
        if not (count := _number_count(list(spelled.values()))):
            return None
        for text in (text for text in spelled if "," in text and DECIMAL_COMMA.fullmatch(text)):
            raise NumValueError(
                f"{place_of(cells, texts.index(text))}: the column {name!r} has {shorten(text)}, which looks like a "
                "decimal comma. If it is one, use --decimal comma. If it is a list, put a space after each comma."
            )
        values, rests = _stacked(texts, {text: split(each, count) for text, each in spelled.items()}, count)
        units = {rest for rest, own in zip(rests, values, strict=True) if not np.isnan(own[0])}
        if isinstance(rest := words(name, rests), Category) and "" not in units:  # the missing number says it
            rest.categories = [each for each in rest.categories if each]
        closed = isinstance(rest, Category) and len(units) <= MOST_UNITS
        return cls(name=name, scales=list(map(Scale.of, values.T)), rest=rest, units=sorted(units) if closed else None)

    @property
    def kind(self) -> str:
        if self.rest.kind != "constant":
            return f"{self._numbers} and {self.rest.kind}"
        return self._numbers + "".join(f" in {unit}" for unit in self.units or () if unit and len(self.scales) == 1)

    @property
    def fields(self) -> Sequence[Field]:
        return [*self.scales, self.rest]

    def read(self, cells: pd.Series, odd: Oddities) -> list[np.ndarray]:
        if self._unit_of_bare_number == "" and (plain := plain_numbers(cells)) is not None:
            values, rests = plain[:, None], [""] * len(cells)
        else:
            texts = self.texts(cells)
            parts = {text: self._parts(text) for text in set(texts)}
            for at in (at for at, text in enumerate(texts) if parts[text] is None):
                raise self.refusal(cells, at, f"but in training it held {self._like}. {_REMEDY}")
            values, rests = _stacked(texts, {text: each for text, each in parts.items() if each}, len(self.scales))
        own = self.rest.values(rests, cells)
        if isinstance(self.rest, Category):
            odd.unseen[self.name] += sum(index < 0 and rest != "" for index, rest in zip(own, rests, strict=True))
        return [*(scale.noted(each, self.name, odd) for scale, each in zip(self.scales, values.T, strict=True)), own]

    def shown(self, cells: pd.Series) -> list[str]:
        return list(map(self._spelled, self.texts(cells)))

    def _spelled(self, text: str) -> str:
        """As in training. A table that was stored with `€( )` for a unit goes on reading that so."""
        if self.scales[0].knots in ([0], [1], [0, 1]):
            text = _AS_TRUTHS.get(text.casefold(), text)
        return text if split(text, len(self.scales))[1] in (self.units or ()) else respelled(text)

    def _parts(self, text: str) -> tuple[list[float], str] | None:
        """None for a cell that this column cannot hold."""
        values, rest = split(self._spelled(text), len(self.scales))
        if self.units is None or not isinstance(self.rest, Category):
            return values, rest
        if not values:
            return (values, rest) if not rest or rest in self.rest.categories else None
        if rest in self.units:
            return values, rest
        bare = not rest or (self.units == [""] and rest in ("+", *CURRENCY_SIGNS))
        return (values, unit) if bare and (unit := self._unit_of_bare_number) is not None else None

    @property
    def _unit_of_bare_number(self) -> str | None:
        """None where that is in doubt: among several units, and among percentages, where 0.35 may mean 35%."""
        if len(self.scales) > 1:
            return None
        if self.units is None or "" in self.units:
            return ""
        return self.units[0] if len(self.units) == 1 and "%" not in self.units[0] else None

    @property
    def _like(self) -> str:
        units = " or ".join(shorten(unit) if unit else "no unit" for unit in self.units or ())
        return f"{self._numbers} with {units}"

    @property
    def _numbers(self) -> str:
        return "a number" if len(self.scales) == 1 else f"{len(self.scales)} numbers"


def _stacked(texts: list[str], parts: dict[str, tuple[list[float], str]], count: int) -> tuple[np.ndarray, list[str]]:
    """The numbers (N, count), with NaN for a missing one, and the rests."""
    padded = {text: values + [np.nan] * (count - len(values)) for text, (values, _) in parts.items()}
    return np.array([padded[text] for text in texts]).reshape(len(texts), count), [parts[text][1] for text in texts]


def _number_count(distinct: list[str]) -> int:
    """Above 0 if the cells differ mostly by their numbers: then as many as one in ten of those with numbers has."""
    parts = [split(text, _MOST_NUMBERS) for text in distinct]
    counts = [len(values) for values, _ in parts if values]
    if not counts or len({rest for values, rest in parts if values or rest}) > max(len(parts) / 2, 1):
        return 0
    return int(np.quantile(counts, 0.9, method="higher"))
