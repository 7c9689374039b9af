"""Columns whose cells recur: categories, and truth values."""

import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse

from numvalue.tabular.cells import MISSING, PLAIN, cleaned
from numvalue.tabular.columns.base import UNKNOWN_TOKEN, Column, Field, Inputs, Oddities, one_hot

_TRUTHS = {"true": "true", "yes": "true", "1": "true", "false": "false", "no": "false", "0": "false"}


class Category(Column):
    """It is its own field, whose values are indices of `categories`, or -1 for an unseen one."""

    free: ClassVar[bool] = False
    type: Literal["category"] = "category"
    categories: list[str]

    @property
    def kind(self) -> str:
        return f"{len(self.categories)} categories" if len(self.categories) > 1 else "constant"

    @property
    def fields(self) -> Sequence[Field]:
        return [self]

    def read(self, cells: pd.Series, odd: Oddities) -> list[np.ndarray]:
        indices = self.values(self.texts(cells), cells)
        odd.unseen[self.name] += int((indices < 0).sum())
        return [indices]

    def shown(self, cells: pd.Series) -> list[str]:
        texts = self.texts(cells)
        pairs = zip(texts, self.values(texts, cells), strict=True)
        return [text if index < 0 else self.categories[index] for text, index in pairs]

    def values(self, texts: list[str], cells: pd.Series) -> np.ndarray:
        """A text that is no category as it stands is the one from which it differs only as `_loosely` allows."""
        exact, loose = self._spellings
        found = {text: [exact[text]] if text in exact else loose.get(_loosely(text), [-1]) for text in set(texts)}
        for at in (at for at, text in enumerate(texts) if len(found[text]) > 1):
            choices = " or ".join(repr(self.categories[index]) for index in found[texts[at]])
            raise self.refusal(cells, at, f"which could be {choices}. Spell it as one of them.")
        return np.array([found[text][0] for text in texts], int)

    @cached_property
    def _spellings(self) -> tuple[dict[str, int], dict[str, list[int]]]:
        loose = defaultdict(list)
        for index, text in enumerate(self.categories):
            loose[_loosely(text)].append(index)
        return {text: index for index, text in enumerate(self.categories)}, loose

    def tokens(self, place: int) -> list[str]:
        """A single category tells nothing, and has none."""
        return [f"<{place}:{index}>" for index in range(len(self.categories)) if len(self.categories) > 1]

    def spelled(self, values: np.ndarray, place: int) -> list[str]:
        tokens = [*self.tokens(place), UNKNOWN_TOKEN]
        return [tokens[index] for index in values] if len(tokens) > 1 else [""] * len(values)

    def inputs(self, values: np.ndarray) -> Inputs:
        codes = sparse.csr_matrix(np.where(values < 0, np.nan, values)[:, None])
        return Inputs(codes, one_hot(values, len(self.categories)), categorical=True)


class Truth(Category):
    """True or false, in any case. Once it is fitted it also reads yes and no, and 1 and 0."""

    type: Literal["truth"] = "truth"  # type: ignore[assignment]

    @classmethod
    def of(cls, name: str, texts: list[str]) -> Self | None:
        seen = {"" if text.casefold() in MISSING else text.casefold() for text in texts}
        fits = seen - {""} and seen <= {"", "true", "false"}
        return cls(name=name, categories=sorted({*seen, "true", "false"})) if fits else None

    @property
    def kind(self) -> str:
        return "true or false"

    def values(self, texts: list[str], cells: pd.Series) -> np.ndarray:
        truths = ["" if text.casefold() in MISSING else _TRUTHS.get(text.casefold(), text) for text in texts]
        for at in (at for at, text in enumerate(truths) if text not in ("", "true", "false")):
            raise self.refusal(cells, at, "but in training it held true or false. Write one, or leave the cell empty.")
        return super().values(truths, cells)


def _loosely(text: str) -> str:
    """Without what a keyboard or pandas may change: `007` becomes 7 in a piece of a file that has only digits."""
    text = " ".join(unicodedata.normalize("NFKC", cleaned(text)).casefold().split())
    text = text.removesuffix(".") or text
    return str(float(text)) if PLAIN.fullmatch(text) and len(text) < 16 else text
