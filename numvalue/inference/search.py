"""The probabilities of the numbers that a model can write after one prompt, by a search over tokens."""

import inspect
import re
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import Cache, PreTrainedTokenizerBase

from numvalue.errors import NumValueError
from numvalue.inference.rows import NOT_FINITE
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.generation import select_rows
from numvalue.modeling.workarounds import CACHE
from numvalue.modeling.wrapper import Wrapper
from numvalue.numerals import MARKER, NUMBER, STOP, Number
from numvalue.tokenization.spelling import reader_spellings

_WRITTEN = re.compile(MARKER + f"? ?({NUMBER})".encode())
_MINUS = "−".encode()
_ENDINGS = (b"000", b"00", b"0", b".0", _MINUS[1:] + b"0", _MINUS[2:] + b"0")  # one of them mends any open number
_ALIKE = bytes.maketrans(b"23456789", b"1" * 8)  # the grammar tells only 0 from the other digits
_FINENESS = 64  # a text that is this many times less likely than one sample is followed only by lot


class Continuations(NamedTuple):
    """Tokens that are in neither part leave no number."""

    going_on: np.ndarray  #: ids
    #: Ids, by where the number ends, counted in the text so far and the bytes that these tokens add to the number.
    ending: dict[tuple[int, bytes], np.ndarray]


class NumberWriter:
    """Follows a text that is to begin with one number, after an optional `<num>` and an optional space."""

    def __init__(self, backend: Tokenizer, size: int) -> None:
        """`size` is the width of the logits, which may exceed the vocabulary."""
        # A currency sign leaves no number here. Else `-$5` would count, and `$5` would not.
        spellings = reader_spellings(backend, grammar_version=1)[:size]
        self.spellings = [each or STOP for each in spellings] + [STOP] * (size - len(spellings))
        self._ids = defaultdict(list)
        for index, spelled in enumerate(self.spellings):
            self._ids[spelled].append(index)
        self._known: dict[tuple[bytes, bool], Continuations] = {}

    def after(self, text: bytes, *, spaced: bool) -> Continuations:
        """With `spaced`, the space before the number is not optional."""
        key = (re.sub(b"(?<=[0-9.])0", b"1", text).translate(_ALIKE), spaced)
        if key not in self._known:
            self._known[key] = self._sort(*key)
        return self._known[key]

    def _sort(self, text: bytes, spaced: bool) -> Continuations:
        going_on = []
        ending: dict[tuple[int, bytes], list[int]] = defaultdict(list)
        for spelled, ids in self._ids.items():
            longer = text + spelled
            if spaced and longer.removeprefix(MARKER)[:1] not in (b"", b" "):
                continue
            if any((match := _WRITTEN.match(longer + more)) and match.end() > len(longer) for more in _ENDINGS):
                going_on += ids
            elif match := _WRITTEN.match(longer):
                ending[match.end(), longer[len(text) : match.end()]] += ids
        ids_of = {key: np.array(ids) for key, ids in ending.items()}
        return Continuations(np.array(sorted(going_on, key=self.spellings.__getitem__), np.int64), ids_of)


def written_number(text: bytes, end: int, added: bytes) -> str:
    """The number that `text` becomes under a key of `Continuations.ending`."""
    return (text + added)[:end].removeprefix(MARKER).strip().decode()


def thin(weights: np.ndarray, count: int, least: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """At most `count` indices, and new weights with the same expectation (Fearnhead and Clifford, 2003).

    The heavy stay. The others are drawn evenly along their order, and all get one weight, `least` or more.
    """
    tails = np.pad(np.sort(weights), (count, 0)).cumsum()[::-1][:count]
    level = max((tails / np.arange(count, 0, -1)).min(), least, np.finfo(float).tiny)
    reached = np.floor((np.minimum(weights, level) / level).cumsum() + rng.random())
    kept = np.flatnonzero(np.diff(reached, prepend=0))[:count]
    return kept, np.maximum(weights[kept], level)


class Search:
    """Grows a tree of distinct texts, each with its probability. Masking tokens instead would bend the distribution."""

    def __init__(self, model: Any, tokenizer: PreTrainedTokenizerBase, width: int) -> None:
        self.model, self.tokenizer, self.width = model, tokenizer, width
        self.ours = isinstance(model.config, NumValueConfig)
        inner = model.get_base_model() if hasattr(model, "get_base_model") else model
        self.takes_positions = "position_ids" in inspect.signature(inner.forward).parameters
        self.select_rows = inner._reorder_cache if isinstance(inner, Wrapper) else select_rows  # with its own state
        self.writer: NumberWriter | None = None

    def run(
        self, prompt: list[int], budget: int, spaced: bool, rng: np.random.Generator
    ) -> tuple[dict[Decimal, float], float]:
        """The probability of each value, and that of the numbers which are too long."""
        ids, cache = torch.tensor([prompt], device=self.model.device), None
        texts, weights = [b""], np.ones(1)
        written: dict[str, float] = defaultdict(float)
        for _ in range(budget):
            chances, cache = self._next(ids, len(prompt), cache)
            writer = self.writer = self.writer or NumberWriter(self.tokenizer.backend_tokenizer, chances.shape[1])
            options = [writer.after(text, spaced=spaced) for text in texts]
            for text, weight, own, option in zip(texts, weights, chances, options, strict=True):
                for key, tokens in option.ending.items():
                    written[written_number(text, *key)] += weight * own[tokens].sum(dtype=float)
            parents = np.repeat(np.arange(len(texts)), [len(option.going_on) for option in options])
            tokens = np.concatenate([option.going_on for option in options])
            weights = weights[parents] * chances[parents, tokens]
            least = (weights.sum() + sum(written.values())) / (_FINENESS * self.width)
            kept, weights = thin(weights, self.width, least, rng)
            if not len(kept):
                break
            parents, tokens = parents[kept], tokens[kept]
            texts = [texts[parent] + writer.spellings[token] for parent, token in zip(parents, tokens, strict=True)]
            rows = ids.new_tensor(parents)
            ids = torch.cat([ids[rows], ids.new_tensor(tokens)[:, None]], 1)
            if cache is not None:
                self.select_rows(cache, rows)

        found: dict[Decimal, float] = defaultdict(float)
        for number, chance in written.items():
            with suppress(NumValueError):  # an exponent of some twenty digits
                found[Number(number, 0, len(number)).value] += float(chance)
        left_out = weights.sum() + sum(written.values()) - sum(found.values())
        return {value: weight for value, weight in found.items() if weight > 0}, left_out

    def _next(self, ids: torch.Tensor, given: int, cache: Cache | None) -> tuple[np.ndarray, Cache | None]:
        """(B, V) probabilities. A backbone whose state is no `Cache` reads the whole text at each step."""
        start = 0 if cache is None else ids.shape[1] - 1
        columns = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
        inputs = {"input_ids": ids[:, start:], "use_cache": True, "logits_to_keep": 1}
        if self.takes_positions:  # as in generate(): Bamba, for one, would count from 0 again
            inputs["position_ids"] = columns[:, start:]
        if cache is not None:
            inputs[CACHE] = cache
        elif self.ours:
            inputs["given_mask"] = columns < given
        output = self.model(**inputs)
        chances, cache = output.logits[:, -1].float().softmax(1), output.get(CACHE)
        if chances.isnan().any():
            raise NumValueError(NOT_FINITE)
        return chances.cpu().numpy(), cache if isinstance(cache, Cache) else None
