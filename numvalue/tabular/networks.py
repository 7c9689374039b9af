"""Our own part of a blend: a few language models, which read each row as a prompt and predict a distribution."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from numvalue.console import progress_bar
from numvalue.data import Example
from numvalue.inference.one_pass import next_mixtures
from numvalue.inference.rows import Row, encode
from numvalue.tabular.cells import place_of
from numvalue.tabular.columns import Reading
from numvalue.tabular.columns.base import END_TOKEN
from numvalue.tabular.columns.text import as_text
from numvalue.tabular.facts import Facts
from numvalue.tabular.fitting import clear_positions, default_steps, isolated, padded_tokens, table_recipe, train_model
from numvalue.tabular.splits import Fold
from numvalue.tabular.vocabulary import hiding, table_tokenizer
from numvalue.training.models import build_model

logger = logging.getLogger(__name__)

AT_ONCE = 4096  # rows
_FITTED_ROWS = 2000  # whose numbers the encoder and the head are fitted to


class Prediction(NamedTuple):
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass
class Networks:
    facts: Facts
    models: list[Any]
    tokenizer: Any = None

    def fit(
        self, table: pd.DataFrame, readings: list[Reading], values: np.ndarray, folds: list[Fold], progress: bool
    ) -> np.ndarray:
        """One model for each fold. Returns what each predicts for its held-out rows, fold after fold."""
        facts, settings, standard = self.facts, self.facts.settings, self.facts.transform.apply(values)
        prompts, answers = self.prompts(table, readings), [f" {value:.5f}" for value in standard]
        learned = np.random.default_rng(settings.random_state).permutation(np.concatenate(folds[0]))
        shown = [text for at in learned[:_FITTED_ROWS] for text in (prompts[at], answers[at])]
        own, rows, found = self._own(readings), list[Row](), []
        marks = [token for each in own for token in each.field.tokens(each.place)]
        base = None if settings.backbone else table_tokenizer(marks, [prompts[at] for at in learned])
        fixed = sum(bool(each.field.spelled(each.values[:1], each.place)[0]) for each in own if not each.field.free)
        with progress_bar(show=progress) as bar:
            task = bar.add_task("Training", total=None)
            for number, (rest, held) in enumerate(folds):
                seed = int(np.random.default_rng([settings.random_state, number]).integers(2**31))
                recipe = partial(table_recipe, settings.backbone, seed=seed, overrides=settings.overrides or {})
                with isolated(seed):
                    model, self.tokenizer = build_model(recipe(1), lambda: shown, base)
                    self.models.append(model)
                    if not rows:  # they need the first model's tokenizer
                        rows = self.rows(table, prompts, answers)
                        usual = default_steps(len(learned), padded_tokens(rows), pretrained=base is None)
                        steps = settings.max_steps or usual
                        bar.update(task, total=len(folds) * steps)
                    held_rows, training, hidden = [rows[at] for at in held], [rows[at] for at in rest], None
                    if base is not None:
                        clear_positions(model, fixed)
                        hidden = hiding(self.tokenizer, training)
                    error, advance = partial(_error, model, held_rows, standard[held]), partial(bar.advance, task)
                    taken = train_model(recipe(steps), model, self.tokenizer, training, hidden, error, advance)
                facts.steps.append(taken)
                bar.update(task, completed=(number + 1) * steps)
                found.append(self._predicted(model, held_rows, None)[0])
                logger.info("Model %d of %d took %d steps.", number + 1, len(folds), taken)
        return np.concatenate(found)

    def predict(self, table: pd.DataFrame, readings: list[Reading], reach: float | None) -> Prediction:
        """The models' mean, and the means of their quantiles at the log-odds ±`reach`. Without one, thrice the mean."""
        rows = self.rows(table, self.prompts(table, readings), [""] * len(table))
        return Prediction(*np.mean([self._predicted(model, rows, reach) for model in self.models], 0))

    def prompts(self, table: pd.DataFrame, readings: list[Reading]) -> list[str]:
        """For a pretrained model, which knows words: `power 74 bhp, fuel Diesel, price:`. A missing cell is left out.

        For a new one: ` 0.4120<missing><2:0><3>butter, salted<end>`. Measurements and categories come first and take
        one token each, so a token's position tells its column.
        """
        if not self.facts.settings.backbone:
            parts = [each.field.spelled(each.values, each.place) for each in self._own(readings)]
            return ["".join(row) + END_TOKEN for row in zip(*parts, strict=True)]
        parts = [
            [text and as_text(f"{column.name.replace('_', ' ')} {text}, ") for text in column.shown(table.iloc[:, at])]
            for at, column in enumerate(self.facts.columns)
            if at not in self.facts.unread
        ]
        return ["".join(row) + as_text(f"{self.facts.target.replace('_', ' ')}:") for row in zip(*parts, strict=True)]

    def rows(self, table: pd.DataFrame, prompts: Sequence[str], answers: Sequence[str]) -> list[Row]:
        examples = [Example(prompts[at], answers[at], origin=place_of(table, at)) for at in range(len(table))]
        pieces = (examples[start : start + AT_ONCE] for start in range(0, len(examples), AT_ONCE))
        return [row for piece in pieces for row in encode(piece, self.tokenizer, self.models[0].config, end=False)]

    def _own(self, readings: list[Reading]) -> list[Reading]:
        return sorted((each for each in readings if each.place not in self.facts.unread), key=lambda x: x.field.free)

    def _predicted(self, model: Any, rows: Sequence[Row], reach: float | None) -> np.ndarray:
        mixtures, undo = next_mixtures(model, "mixture", rows), self.facts.transform.undo
        mean = (np.exp(mixtures.log_weights) * undo(mixtures.centers)).sum(1)
        ends = [mean, mean] if reach is None else undo(mixtures.quantiles(np.array([-reach, reach]))).T
        return np.array([mean, *ends])


def _error(model: Any, rows: Sequence[Row], standard: np.ndarray) -> float:
    mixtures = next_mixtures(model, "mixture", rows)
    return float((((np.exp(mixtures.log_weights) * mixtures.centers).sum(1) - standard) ** 2).mean())
