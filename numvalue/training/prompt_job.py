"""A run on prompts and completions: its trainer, and its score by generating."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainingArguments

from numvalue import processes
from numvalue.data import Example
from numvalue.data.tables import MissingColumn
from numvalue.errors import NumValueError, explaining, shorten
from numvalue.eval import report
from numvalue.eval.lengths import score_longer
from numvalue.eval.quantities import NUMERIC, true_value
from numvalue.eval.runner import answer
from numvalue.inference.complete import Questions
from numvalue.inference.rows import Row, check_limits, encode, padding_id
from numvalue.training import record
from numvalue.training.arguments import TEXT_METRICS, best_metric
from numvalue.training.checkpoints import Interrupts
from numvalue.training.data import Collator, Splits, StreamedRows
from numvalue.training.models import Pair, build_model
from numvalue.training.recipe import Recipe
from numvalue.training.trainer import RecipeTrainer

logger = logging.getLogger(__name__)


class PromptJob:
    def __init__(self, recipe: Recipe, *, longer: bool) -> None:
        with explaining(
            "", "Those keys are under data. For raw text, name its column in data.text_column.", MissingColumn
        ):
            self.recipe, self.splits, self._longer = recipe, Splits.of(recipe), longer
        self.periodic = self.splits.periodic
        _check_metric(best_metric(recipe), self.periodic)

    def build_model(self) -> Pair:
        return build_model(self.recipe, self.splits.vocabulary_texts)

    def trainer(
        self,
        model: PreTrainedModel,
        tokenizer: PreTrainedTokenizerBase,
        arguments: TrainingArguments,
        interrupts: Interrupts,
    ) -> RecipeTrainer:
        """Each row is checked against the model here, before the first step."""
        splits, rows = self.splits, partial(_rows, tokenizer=tokenizer, config=model.config)
        self._test = Questions.of(splits.test, tokenizer, model.config)
        return RecipeTrainer(
            model=model,
            recipe=self.recipe,
            args=arguments,
            processing_class=tokenizer,
            data_collator=Collator(padding_id(tokenizer)),
            train_dataset=StreamedRows(splits, rows, arguments) if splits.train is None else rows(splits.train),
            periodic=Questions(splits.periodic, rows(splits.periodic), fallback_count=0),
            interrupts=interrupts,
        )

    def score(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, batch_size: int, folder: Path
    ) -> dict[str, Any] | None:
        """And save the results."""
        splits = self.splits
        if not splits.test:
            return None
        logger.info("Answering the %d prompts of the test set.", len(splits.test))
        results = answer(model, tokenizer, self._test, batch_size=batch_size, progress=True, sharded=True)
        results["seen_in_training"] = splits.seen
        if self._longer and (items := splits.longer()):
            results["longer"] = score_longer(model, tokenizer, items, batch_size)
        processes.on_main(lambda: report.save(results, folder))
        processes.on_main(lambda: record.write_plot(folder, results, splits.trained_lengths))
        return results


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
