"""Free text: prose, or a code such as a SMILES string, in which case and each digit count."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.linalg import norm

from numvalue.tabular.cells import split, with_numbers
from numvalue.tabular.columns.base import Column, Field, Inputs, Oddities
from numvalue.tabular.columns.scale import Scale

#: In a code a digit is a symbol, and must get no `<num>`. These are Unicode's monospace digits.
_AS_SYMBOLS = str.maketrans("0123456789", "".join(map(chr, range(0x1D7F6, 0x1D800))))
_MOST_TERMS, _TREE_TERMS = 20_000, 500


class Text(Column):
    """It is its own field, whose values are the texts."""

    free: ClassVar[bool] = True
    type: Literal["text"] = "text"
    in_text: Scale | None  #: of the numbers in prose. None in a code
    terms: list[str] = []  #: for the trees and ridge, the commonest first: words and their pairs, or runs of characters
    shares: list[float] = []  #: of the training rows that have each term

    @classmethod
    def of(cls, name: str, texts: list[str]) -> Self:
        inside = [value for text in set(texts) for value in split(text, len(text))[0]] if is_prose(texts) else None
        self = cls(name=name, in_text=None if inside is None else Scale.of(np.array(inside)))
        counts = (counter := self._counter()).fit_transform(texts).getnnz(0)
        kept = np.argsort(-counts, kind="stable")[: np.clip((counts > 1).sum(), 1, _MOST_TERMS)]
        self.terms = counter.get_feature_names_out()[kept].tolist()
        self.shares = ((counts[kept] + 1) / (len(texts) + 1)).round(9).tolist()
        return self

    @property
    def kind(self) -> str:
        return "text"

    @property
    def fields(self) -> Sequence[Field]:
        return [self]

    def read(self, cells: pd.Series, odd: Oddities) -> list[np.ndarray]:
        return [self.values(self.texts(cells), cells)]

    def values(self, texts: list[str], cells: pd.Series) -> np.ndarray:
        return np.array(texts, object)

    def tokens(self, place: int) -> list[str]:
        return [f"<{place}>"]

    def spelled(self, values: np.ndarray, place: int) -> list[str]:
        (opening,), scale = self.tokens(place), self.in_text
        if scale is None:
            return [opening + as_text(text).translate(_AS_SYMBOLS) for text in values]
        spell = cache(lambda value: scale.spelled(np.array([value]), place)[0] + " ")
        return [opening + with_numbers(as_text(f" {text}").lower(), spell) for text in values]

    def inputs(self, values: np.ndarray) -> Inputs:
        """Ridge gets TF-IDF of prose. A code's counts stay as they are, since they tell its size."""
        counts, sizes = self._fitted_counter.transform(values), np.log1p([[len(text)] for text in values])
        weighted = counts / 4
        if self.in_text is not None:
            weighted = counts.log1p().multiply(1 - np.log(self.shares)).tocsr()
            weighted = sparse.diags(1 / norm(weighted, axis=1).clip(1e-9)) @ weighted
        return Inputs(*(sparse.hstack([sizes, each], "csr") for each in (counts[:, :_TREE_TERMS], weighted)))

    @cached_property
    def _fitted_counter(self) -> Any:
        return self._counter(vocabulary=self.terms)

    def _counter(self, **options: Any) -> Any:
        from sklearn.feature_extraction.text import CountVectorizer  # our models alone predict without it

        if self.in_text is None:
            return CountVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False, dtype=float, **options)
        return CountVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", dtype=float, **options)


def is_prose(texts: list[str]) -> bool:
    return sum(" " in text for text in texts) > sum(map(bool, texts)) / 2


def as_text(cell: str) -> str:
    """So that no cell is taken for a special token."""
    return cell.replace("<", "< ")
