"""Several models for one table: fitting them, their mean prediction, and its interval.

Each model holds out other rows. On those it stops early, and on those its intervals are calibrated: a row's score is
how far out in the model's distribution the true value lay, and an interval reaches as far out as the wanted share of
the scores (distributional conformal prediction: Chernozhukov et al., arXiv:1909.07889).
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import BaseModel, NonNegativeInt, PositiveInt

from numvalue.console import progress_bar
from numvalue.data import Example
from numvalue.errors import NumValueError
from numvalue.inference.one_pass import next_mixtures
from numvalue.inference.rows import Row, encode
from numvalue.tabular.columns import Column
from numvalue.tabular.fitting import clear_positions, default_steps, seeded, table_recipe, train_model
from numvalue.tabular.prompts import Oddities, compact_prompts, fixed_tokens, named_prompts
from numvalue.tabular.target import Transform, place_of, target_values
from numvalue.tabular.vocabulary import hiding, table_tokenizer
from numvalue.training.models import build_model

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_LEAST_ROWS, _MODELS = 5, 4
_HELD_SHARE, _LEAST_HELD, _MOST_HELD = 0.1, 10, 1000
_FITTED_ROWS = 2000  # whose numbers the encoder and the head are fitted to
_AT_ONCE = 4096  # rows


class Settings(BaseModel):
    backbone: str | None = None
    n_models: PositiveInt | None = None
    max_steps: PositiveInt | None = None
    random_state: NonNegativeInt = 0
    overrides: dict[str, Any] | None = None


class Facts(BaseModel):
    """All that was learned but the weights."""

    format_version: int = FORMAT_VERSION
    settings: Settings
    columns: list[Column]
    named: bool = True  #: False if the columns came without names
    target: str
    transform: Transform
    steps: list[int] = []  #: that each model took
    scores: list[float] = []  #: of the held-out rows, in rising order


class Prediction(NamedTuple):
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Ensemble:
    facts: Facts
    models: list[Any]
    tokenizer: Any

    @classmethod
    def fit(
        cls, table: pd.DataFrame, target: pd.Series, settings: Settings, *, progress: bool = False, later: Any = None
    ) -> Self:
        """The columns' names are distinct texts. The rows of the table `later` are only checked against the context."""
        if len(table) < _LEAST_ROWS or not table.shape[1]:
            raise NumValueError(
                f"The table has {len(table)} sample(s) and {table.shape[1]} column(s) beside the target. "
                f"Give at least {_LEAST_ROWS} rows and one column."
            )
        values = target_values(target.set_axis(table.index))
        transform, columns = Transform.of(values), [Column.of(str(name), cells) for name, cells in table.items()]
        name = target.name if isinstance(target.name, str) else "target"
        self = cls(Facts(settings=settings, columns=columns, target=name, transform=transform), [], None)
        logger.info("The columns hold: %s.", "; ".join(f"{each.name}: {each.kind}" for each in columns))
        with seeded(0):
            self._train(table, transform.apply(values), progress, later)
        return self

    def _train(self, table: pd.DataFrame, standard: np.ndarray, progress: bool, later: Any) -> None:
        facts, settings = self.facts, self.facts.settings
        order = np.random.default_rng(settings.random_state).permutation(len(table))
        prompts, answers = self.prompts(table, Oddities.none()), [f" {value:.5f}" for value in standard]
        shown = [text for at in order[:_FITTED_ROWS] for text in (prompts[at], answers[at])]
        count, steps = settings.n_models or (1 if settings.backbone else _MODELS), settings.max_steps
        steps = steps or default_steps(len(table), pretrained=bool(settings.backbone))
        size = min(max(round(_HELD_SHARE * len(table)), min(_LEAST_HELD, len(table) // 4)), _MOST_HELD)
        base = None if settings.backbone else table_tokenizer(facts.columns, prompts)
        rows: list[Row] = []
        with progress_bar(show=progress) as bar:
            task = bar.add_task("Training", total=count * steps)
            for number in range(count):
                seed = int(np.random.default_rng([settings.random_state, number]).integers(2**31))
                recipe = table_recipe(settings.backbone, steps, seed, settings.overrides or {})
                with seeded(seed):
                    model, self.tokenizer = build_model(recipe, lambda: shown, base)
                if base is not None:
                    clear_positions(model, fixed_tokens(facts.columns))
                self.models.append(model)
                if not rows and later is not None:
                    self.rows(later, self.prompts(later, Oddities.none()), [""] * len(later))
                rows = rows or self.rows(table, prompts, answers)
                held, rest = np.split(np.roll(order, -number * size), [size])
                held_rows, training = [rows[at] for at in held], [rows[at] for at in rest]
                error = partial(_squared_error, model, held_rows, standard[held])
                hidden = hiding(self.tokenizer, training) if base is not None else None
                taken = train_model(recipe, model, self.tokenizer, training, hidden, error, partial(bar.advance, task))
                bar.update(task, completed=(number + 1) * steps)
                facts.steps.append(taken)
                facts.scores += abs(next_mixtures(model, "mixture", held_rows).log_odds(standard[held])).tolist()
                logger.info("Model %d of %d took %d steps.", number + 1, count, taken)
        facts.scores.sort()

    def prompts(self, table: pd.DataFrame, odd: Oddities) -> list[str]:
        if self.facts.settings.backbone:
            return named_prompts(self.facts.columns, table, odd, self.facts.target)
        return compact_prompts(self.facts.columns, table, odd)

    def rows(self, table: pd.DataFrame, prompts: Sequence[str], answers: Sequence[str]) -> list[Row]:
        examples = [Example(prompts[at], answers[at], origin=place_of(table, at)) for at in range(len(table))]
        pieces = (examples[start : start + _AT_ONCE] for start in range(0, len(examples), _AT_ONCE))
        return [row for piece in pieces for row in encode(piece, self.tokenizer, self.models[0].config, end=False)]

    def predict(self, table: pd.DataFrame, coverage: float | None, odd: Oddities) -> Prediction:
        """`table` has the training columns, in their order. Without a `coverage`, each interval is its mean alone."""
        reach = None if coverage is None else self.reach(coverage)
        undo, found = self.facts.transform.undo, np.zeros((3, len(table)))
        for start in range(0, len(table), _AT_ONCE):
            piece, sums = table.iloc[start : start + _AT_ONCE], found[:, start : start + _AT_ONCE]
            rows = self.rows(piece, self.prompts(piece, odd), [""] * len(piece))
            for model in self.models:
                mixtures = next_mixtures(model, "mixture", rows)
                mean = (np.exp(mixtures.log_weights) * undo(mixtures.centers)).sum(1)
                ends = [mean, mean] if reach is None else undo(mixtures.quantiles(np.array([-reach, reach]))).T
                sums += np.array([mean, *ends]) / len(self.models)
        return Prediction(found[0], np.minimum(found[1], found[0]), np.maximum(found[2], found[0]))

    def reach(self, coverage: float) -> float:
        """The log-odds at which an interval with this coverage ends."""
        if isinstance(coverage, bool) or not isinstance(coverage, float | np.floating) or not 0 < coverage < 1:
            raise NumValueError(f"The interval's coverage is {coverage!r}. Give a share between 0 and 1, such as 0.9.")
        scores = self.facts.scores
        if (rank := math.ceil(round((len(scores) + 1) * coverage, 9))) > len(scores):
            raise NumValueError(
                f"The intervals were calibrated on {len(scores)} rows, which vouch for a coverage of "
                f"{len(scores) / (len(scores) + 1):.4g} at most, not {coverage}. "
                "Ask for less, or fit more rows or more models."
            )
        return scores[rank - 1]


def _squared_error(model: Any, rows: Sequence[Row], standard: np.ndarray) -> float:
    mixtures = next_mixtures(model, "mixture", rows)
    return float((((np.exp(mixtures.log_weights) * mixtures.centers).sum(1) - standard) ** 2).mean())
