"""The probabilities of the numbers that a model can write after one prompt."""

import inspect
from collections import defaultdict
from contextlib import suppress
from decimal import Decimal
from typing import Any

import numpy as np
import torch
from transformers import Cache, PreTrainedTokenizerBase

from numvalue.errors import NumValueError
from numvalue.modeling.compat import CACHE
from numvalue.modeling.configuration import NumValueConfig
from numvalue.numerals import Number
from numvalue.quantities.continuations import NumberWriter, written_number

_FINENESS = 64  # a text that is this many times less likely than one sample is followed only by lot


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
                self.model._reorder_cache(cache, rows) if self.ours else cache.reorder_cache(rows)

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
            raise NumValueError("The model's logits are not finite. Check its weights, or load it in float32.")
        return chances.cpu().numpy(), cache if isinstance(cache, Cache) else None
