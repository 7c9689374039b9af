"""`predict_numbers`: the distribution of the number that a model writes next."""

import logging
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import cached_property

import numpy as np
import torch
from scipy.special import logit
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.baselines.table import refuse_rival
from numvalue.data.commas import warn_of_examples
from numvalue.data.example import Messages, asked
from numvalue.errors import NumValueError, shorten
from numvalue.inference.one_pass import next_mixtures
from numvalue.inference.rows import check_limits, context_length, encode, evaluating
from numvalue.inference.search import Search
from numvalue.modeling.parts.mixture import Mixtures
from numvalue.numerals import DIGITS

logger = logging.getLogger(__name__)

_Real = int | float | np.floating
_NOTABLE = 0.01  # of a prompt's numbers


class NumberDistribution:
    """The number after one prompt, given that the model writes one. `mass` is the probability that it does."""

    def __init__(self, found: Mapping[Decimal, float], count: int, seed: Sequence[int], problem: str | None) -> None:
        self.mass = float(sum(found.values()))
        self._found, self._count, self._seed, self._problem = found, count, seed, problem

    @property
    def probabilities(self) -> dict[Decimal, float]:
        """By exact value, in rising order. They sum to 1."""
        if self._problem:
            raise NumValueError(self._problem)
        return {value: weight / self.mass for value, weight in sorted(self._found.items())}

    @property
    def mean(self) -> float:
        """The outermost half sample's worth of each tail is drawn in, or one stray `e99` would outweigh all else."""
        values, weights = self._arrays()
        tail = 0.5 / self._count
        return float(values.clip(self.quantile(tail), self.quantile(1 - tail)) @ weights)

    @property
    def median(self) -> float:
        return self.quantile(0.5)

    @property
    def samples(self) -> list[float]:
        """Draws that are independent of each other, and of those for another prompt."""
        values, weights = self._arrays()
        return list(map(float, np.random.default_rng(self._seed).choice(values, self._count, p=weights)))

    def quantile(self, q: float) -> float:
        """The least value that has a share `q` of the probability at or below it."""
        if not (isinstance(q, _Real) and 0 <= q <= 1):
            raise NumValueError(f"q is {q!r}. Give one share from 0 to 1, such as 0.95.")
        return self._quantile(q)

    def _quantile(self, q: float) -> float:
        values, weights = self._arrays()
        return float(values[min(int(np.searchsorted(weights.cumsum(), q)), len(values) - 1)])

    def __repr__(self) -> str:
        figures = "no number" if self._problem else f"median={self.median:g}, mean={self.mean:g}"
        return f"NumberDistribution({figures}, mass={self.mass:.3g})"

    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        known = self.probabilities
        return np.array(list(map(float, known))), np.array(list(known.values()))


class _FromMixture(NumberDistribution):
    """Its quantiles are exact. For the other figures, `count` evenly spaced ones stand for the whole."""

    def __init__(self, mixture: Mixtures, count: int, seed: Sequence[int]) -> None:
        self.mass, self._mixture, self._count, self._seed, self._problem = 1.0, mixture, count, seed, None

    @cached_property
    def _found(self) -> Mapping[Decimal, float]:  # type: ignore[override]
        values = self._mixture.quantiles(logit((np.arange(self._count) + 0.5) / self._count))[0]
        return {Decimal(str(value)): times / self._count for value, times in Counter(values.tolist()).items()}

    def _quantile(self, q: float) -> float:
        return float(self._mixture.quantiles(logit([q]))[0, 0]) if 0 < q < 1 else math.copysign(math.inf, q - 0.5)


def predict_numbers(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    prompts: Sequence[str | Messages],
    *,
    samples: int = 256,
    max_new_tokens: int = 32,
    min_mass: float = 0.01,
    seed: int = 0,
    head: str | None = None,
) -> list[NumberDistribution]:
    """For each prompt, the distribution of the number with which any causal LM's completion begins.

    Args:
        samples: how many texts are followed at once, and how many draws each result has.
        max_new_tokens: for the number and the token that ends it. Longer numbers are left out, with a warning.
        min_mass: where a number is less likely than this, there is a warning, and reading a figure raises.
        head: "mixture" reads that head after the prompt, in one pass, and takes it that a number follows.
    """
    warn_of_examples(examples := asked(prompts, "predict_numbers"))
    for name, value, least in (("samples", samples, 1), ("max_new_tokens", max_new_tokens, 2), ("seed", seed, 0)):
        if not isinstance(value, int | np.integer) or value < least:
            raise NumValueError(f"{name} is {value!r}. Give a whole number, {least} or more.")
    if not (isinstance(min_mass, _Real) and 0 <= min_mass <= 1):
        raise NumValueError(f"min_mass is {min_mass!r}. Give a probability from 0 to 1.")
    refuse_rival(model.config, "give a number's distribution")
    check_limits(examples, model.config, completions=False)
    rows, context = encode(examples, tokenizer, model.config, end=False), context_length(model.config)

    if head is not None:
        mixtures = next_mixtures(model, head, rows)
        return [_FromMixture(mixtures.row(at), samples, [seed, *row.prompt]) for at, row in enumerate(rows)]

    results, problems, cut = [], [], []
    search = Search(model, tokenizer, samples)
    with evaluating(model), torch.no_grad():
        for example, row in zip(examples, rows, strict=True):
            budget = max_new_tokens if context is None else min(max_new_tokens, context - row.prompt_size + 1)
            spaced = not example.turns and example.prompt.endswith((" ", *DIGITS))
            found, left_out = search.run(row.prompt, budget, spaced, np.random.default_rng(seed))
            mass, problem = sum(found.values()), None
            if left_out > _NOTABLE * mass:
                cut.append(example.origin)
            if not (mass > 0 and mass >= min_mass):
                problem = (
                    f"{example.origin}: after {shorten(example.prompt)}, the model writes a number with probability "
                    f"{mass:.2g}. End the prompt right before the number, train on such prompts, or lower min_mass."
                )
                problems.append(problem)
            results.append(NumberDistribution(found, samples, [seed, *row.prompt], problem))
    if cut:
        logger.warning(
            "For %d prompt(s), first %s, over 1%% of the numbers are too long, and are left out. "
            "Raise max_new_tokens, or shorten a prompt that fills the model's context.",
            len(cut),
            cut[0],
        )
    if problems:
        logger.warning("%d prompt(s) have no prediction. %s", len(problems), problems[0])
    return results
