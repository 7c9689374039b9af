"""What each column holds, as learned from the training rows. Each type reads its cells into fields."""

from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
import pydantic

from numvalue.tabular.cells import plain_numbers
from numvalue.tabular.columns.base import Column, Field, Oddities
from numvalue.tabular.columns.category import Category, Truth
from numvalue.tabular.columns.moment import Moment
from numvalue.tabular.columns.number import MOST_UNITS, Number
from numvalue.tabular.columns.scale import Scale
from numvalue.tabular.columns.text import Text, is_prose

__all__ = ["AnyColumn", "Oddities", "Reading", "column_of", "read", "upgraded"]

AnyColumn = Annotated[Number | Category | Truth | Moment | Text, pydantic.Field(discriminator="type")]
_FEW_CATEGORIES = 30


class Reading(NamedTuple):
    """A field of each row."""

    place: int  #: of its column
    field: Field
    values: np.ndarray


def column_of(name: str, cells: pd.Series) -> AnyColumn:
    """The first type that fits. Numbers that pandas holds as categories stay categories."""
    plain = plain_numbers(cells)
    if plain is not None and cells.dtype != "category" and not np.isnan(plain).all():
        return Number(name=name, scales=[Scale.of(plain)], rest=Category(name=name, categories=[""]), units=[""])
    texts = Column(name=name).texts(cells)
    if plain is not None or not any(texts):
        return Category(name=name, categories=sorted(set(texts)))
    typed = Truth.of(name, texts) or Moment.of(name, cells, texts) or Number.of(name, cells, texts, _words)
    return typed or _words(name, texts)


def read(columns: Sequence[Column], table: pd.DataFrame, odd: Oddities) -> list[Reading]:
    """`table` has these columns, in this order."""
    return [
        Reading(place, *each)
        for place, (column, (_, cells)) in enumerate(zip(columns, table.items(), strict=True))
        for each in zip(column.fields, column.read(cells, odd), strict=True)
    ]


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """A column of the formats 1 and 2, which had some measurements, and then categories or else text."""
    named = {"name": stored.get("name"), "grammar_version": stored.get("grammar_version", 1)}
    if (categories := stored.get("categories")) is None:
        rest = {**named, "type": "text", "in_text": stored.get("in_text")}
    else:
        rest = {**named, "type": "category", "categories": categories}
    units = categories if categories and len(categories) <= MOST_UNITS else None
    scales = stored.get("measurements")
    return {**named, "type": "number", "scales": scales, "rest": rest, "units": units} if scales else rest


def _words(name: str, texts: list[str]) -> Category | Text:
    """Whole cells are categories if they recur. Those of several words must do so often, or their words tell more."""
    seen, count = sorted(set(texts)), len(texts)
    if len(seen) <= max(min(_FEW_CATEGORIES, count / 2), count / (100 if is_prose(texts) else 4), 1):
        return Category(name=name, categories=seen)
    return Text.of(name, texts)
