"""A run on prompts and completions: its rows, and its scores by generating."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue import processes
from numvalue.data import Example
from numvalue.data.tables import MissingColumn
from numvalue.errors import NumValueError, explaining, shorten
from numvalue.eval import report
from numvalue.eval.hard import score_hard
from numvalue.eval.lengths import score_longer
from numvalue.eval.quantities import NUMERIC, true_value
from numvalue.eval.runner import answer
from numvalue.inference.complete import Questions
from numvalue.inference.rows import Row, check_limits, encode, padding_id
from numvalue.training import record
from numvalue.training.arguments import TEXT_METRICS, best_metric
from numvalue.training.batch_loss import build_batch_loss
from numvalue.training.data import Collator, Splits, StreamedRows
from numvalue.training.models import Pair, build_model
from numvalue.training.recipe import Recipe
from numvalue.training.run_trainer import Job
from numvalue.training.trainer import Task

logger = logging.getLogger(__name__)


class PromptJob(Job):
    def __init__(self, recipe: Recipe, *, longer: bool) -> None:
        remedy = "Those keys are under data. For raw text, name its column in data.text_column."
        with explaining("", remedy, MissingColumn):
            self.recipe, self.splits, self._longer = recipe, self.split(recipe), longer
        self.periodic = self.splits.periodic
        _check_metric(best_metric(recipe), self.periodic)

    def split(self, recipe: Recipe) -> Splits:
        return Splits.of(recipe)

    def build_model(self) -> Pair:
        return build_model(self.recipe, self.splits.vocabulary_texts)

    def task(self, model: Any, tokenizer: Any, arguments: Any) -> Task:
        """Each row is checked against the model here, before the first step."""
        splits, rows = self.splits, partial(_rows, tokenizer=tokenizer, config=model.config)
        Questions.of(splits.test, tokenizer, model.config)
        training = StreamedRows(splits, rows, arguments) if splits.train is None else rows(splits.train)
        periodic, collate = Questions(self.periodic, rows(self.periodic), 0), Collator(padding_id(tokenizer))
        self.sample = periodic.rows[:1] or [training[0]]
        loss = build_batch_loss(tokenizer, self.recipe.method, arguments.label_smoothing_factor)

        def evaluate(model: PreTrainedModel) -> dict[str, float]:
            size, total = arguments.per_device_eval_batch_size, 0.0
            with processes.together():
                for start in range(0, len(periodic.rows), size)[processes.rank() :: processes.count()]:
                    batch = collate(periodic.rows[start : start + size])
                    batch = {name: each.to(arguments.device) for name, each in batch.items()}
                    total += float(loss(model, model, batch, torch.tensor(1))["loss"])
            per_token = sum(processes.gather(total)) / sum(row.label_count for row in periodic.rows)
            return {"loss": per_token, **periodic_scores(model, tokenizer, periodic, arguments)}

        return Task(training, collate, loss, evaluate, shuffle=splits.train is not None)

    def measure(self, model: Any, tokenizer: Any, batch_size: int) -> dict[str, Any]:
        test = Questions.of(self.splits.test, tokenizer, model.config)
        logger.info("Answering the %d prompts of the test set.", len(test.rows))
        return answer(model, tokenizer, test, batch_size=batch_size, progress=True, sharded=True)

    def score(
        self, model: Any, tokenizer: Any, batch_size: int, folder: Path, reached: Iterable[int]
    ) -> dict[str, Any] | None:
        splits = self.splits
        if not splits.test:
            return None
        results = self.measure(model, tokenizer, batch_size)
        results |= {"seen_in_training": splits.seen, "trained_lengths": splits.trained_lengths(reached)}
        if self._longer and (items := splits.longer()):
            results["longer"] = score_longer(model, tokenizer, items, batch_size)
        if cases := splits.hard(map(int, results.get("longer", {}).get("by_length", ()))):
            results["hard"] = score_hard(model, tokenizer, cases, batch_size)
        processes.on_main(lambda: record.write_plot(folder, results))
        return results


def periodic_scores(model: Any, tokenizer: Any, questions: Questions, arguments: Any) -> dict[str, float]:
    size = arguments.per_device_eval_batch_size
    results = answer(model, tokenizer, questions, batch_size=size, progress=False, sharded=True)
    return {key: results[key] for key in (*report.METRICS, *NUMERIC) if key in results}


def _check_metric(name: str, examples: Sequence[Example]) -> None:
    if name in TEXT_METRICS:
        raise NumValueError(f"Only raw text has {name}. Choose another training.metric_for_best_model, such as loss.")
    for example in examples if name in NUMERIC else ():
        if true_value(example.completion) is None:
            raise NumValueError(
                f"{example.origin or 'An example'}: the completion {shorten(example.completion)} is not one number, "
                f"so there is no {name}. Mend it, or choose another training.metric_for_best_model."
            )


def _rows(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, config: Any) -> list[Row]:
    if getattr(config, "overflow", None) == "error":  # refused here, and not in one process's forward pass
        check_limits(examples, config, completions=True)
    return encode(examples, tokenizer, config)
