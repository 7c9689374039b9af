"""`train`: from a recipe to a run folder."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    TrainingArguments,
    get_scheduler,
    set_seed,
)
from transformers.integrations import get_reporting_integration_callbacks

from numvalue.attach import load
from numvalue.errors import NumValueError
from numvalue.eval import report
from numvalue.eval.rows import check_limits, encode, padding_id
from numvalue.eval.runner import evaluate
from numvalue.folders import next_free, unused
from numvalue.training import record
from numvalue.training.collator import Collator
from numvalue.training.datasets import Splits, StreamedRows
from numvalue.training.models import build_model, model_options
from numvalue.training.progress import Reporter
from numvalue.training.recipe import Recipe
from numvalue.training.recipe_files import DEFAULT_RECIPE, RecipeSource, load_recipe
from numvalue.training.trainer import RecipeTrainer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished run. `results` are those of `evaluate`, or None if the recipe holds nothing out."""

    folder: Path
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    results: dict[str, Any] | None


def train(
    recipe: RecipeSource | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    resume: bool = False,
) -> Run:
    """Train, save and score.

    Args:
        recipe: a built-in name, a YAML file or a dict. By default `nupa-quick`, or the resumed run's own.
        out: a folder that is not in use. By default a new one under `runs/`.
        overrides: values by dotted key, such as `{"training.max_steps": 100}`.
        resume: go on from the last whole checkpoint in `out`.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise NumValueError("numvalue train runs in one process. Start it without torchrun or accelerate launch.")
    if resume:
        if out is None:
            raise NumValueError("--resume needs the run's folder. Name it with --out.")
        folder = Path(out)
        settings = load_recipe(record.stored_recipe(folder) if recipe is None else recipe, overrides)
    else:
        recipe = DEFAULT_RECIPE if recipe is None else recipe
        settings = load_recipe(recipe, overrides)
        name = "run" if isinstance(recipe, Mapping) else Path(recipe).stem
        remedy = "Choose another --out, or add --resume to go on with the run in it."
        folder = next_free(Path("runs", name)) if out is None else unused(out, remedy)

    # Everything that can be refused comes before the first write.
    splits = Splits.of(settings)
    arguments = _arguments(settings, splits, folder)
    checkpoint, step = None, 0
    if resume:
        record.check_same_run(folder, settings)
        checkpoint, step = record.last_checkpoint(folder)
        _check_resumable(folder, checkpoint, step, arguments)
    set_seed(arguments.seed)
    if checkpoint is None:
        model, tokenizer = build_model(settings, splits.vocabulary_texts)
    else:
        model, tokenizer = load(checkpoint, **model_options(settings.backbone))
    trainer, reporter = _trainer(model, tokenizer, splits, arguments)
    try:
        trainer.create_optimizer()
        trainer.get_train_dataloader()
    except (ValueError, ImportError) as error:
        raise NumValueError(f"The recipe's training section needs mending: {' '.join(str(error).split())}") from None
    record.start(folder, settings, arguments.seed)

    logger.info("Training %s parameters in %s, from step %d.", f"{model.num_parameters():,}", folder, step)
    if not 0 < arguments.max_steps <= step:
        with reporter.bar:
            trainer.train(resume_from_checkpoint=None if checkpoint is None else str(checkpoint))
        step = trainer.state.global_step
    model.eval()
    model.config.get_text_config().use_cache = True  # Trainer turns it off
    model.save_pretrained(folder)  # not trainer.save_model, which adds a pickle
    tokenizer.save_pretrained(folder)

    results = None
    if splits.test:
        logger.info("Answering the %d prompts of the test set.", len(splits.test))
        results = evaluate(model, tokenizer, splits.test, batch_size=arguments.per_device_eval_batch_size)
        results["seen_in_training"] = splits.seen
        report.save(results, folder)
    record.write_card(folder, settings, step, results)
    return Run(folder, model, tokenizer, results)


def _arguments(recipe: Recipe, splits: Splits, folder: Path) -> TrainingArguments:
    values = {
        "logging_steps": 0.02,
        "eval_strategy": "steps",
        "eval_steps": 0.1,
        "save_steps": 0.1,
        "save_total_limit": 2,
        "per_device_eval_batch_size": 64,
        "dataloader_pin_memory": torch.cuda.is_available(),
        "disable_tqdm": False,
        "logging_nan_inf_filter": False,
        **recipe.training.arguments,
        "remove_unused_columns": False,
    }
    if not splits.periodic:
        values["eval_strategy"] = "no"
    if splits.train is None:
        values["train_sampling_strategy"] = "sequential"
    try:
        arguments = TrainingArguments(output_dir=str(folder), **values)
        _rehearse(arguments)
    except (ValueError, TypeError, RuntimeError, ImportError) as error:
        raise NumValueError(f"The recipe's training section needs mending: {error}") from None
    return arguments


def _rehearse(arguments: TrainingArguments) -> None:
    """Try the settings that `Trainer` would check only once the run has begun."""
    set_seed(arguments.seed)
    optimizer = torch.optim.AdamW(
        [torch.zeros(1, requires_grad=True)],
        lr=arguments.learning_rate,
        betas=(arguments.adam_beta1, arguments.adam_beta2),
        eps=arguments.adam_epsilon,
        weight_decay=arguments.weight_decay,
    )
    get_scheduler(arguments.lr_scheduler_type, optimizer, 0, max(arguments.max_steps, 1), arguments.lr_scheduler_kwargs)
    for tracker in get_reporting_integration_callbacks(arguments.report_to):
        tracker()


def _check_resumable(folder: Path, checkpoint: Path | None, step: int, arguments: TrainingArguments) -> None:
    if checkpoint is None and (folder / "config.json").exists():
        raise NumValueError(
            f"{folder} holds a finished model, but no checkpoint to go on from. "
            "To train it further, name it as the backbone of a new run."
        )
    if checkpoint is not None and arguments.save_only_model:
        raise NumValueError(
            f"{folder} was saved with save_only_model, so its optimizer cannot go on. "
            f"Name {checkpoint} as the backbone of a new run."
        )
    if 0 < arguments.max_steps < step:
        raise NumValueError(f"{folder} has reached step {step} already. Make --max-steps at least that.")


def _trainer(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, splits: Splits, arguments: TrainingArguments
) -> tuple[RecipeTrainer, Reporter]:
    rows = partial(encode, tokenizer=tokenizer, config=model.config)
    check_limits([*(splits.train or ()), *splits.periodic], model.config, completions=True)
    check_limits(splits.test, model.config, completions=False)
    rows(splits.test)
    dataset: Any
    if splits.train is None:
        dataset = StreamedRows(
            splits,
            rows,
            seed=arguments.seed if arguments.data_seed is None else arguments.data_seed,
            batch_size=arguments.train_batch_size,
            batches=arguments.max_steps * arguments.gradient_accumulation_steps,
        )
    else:
        dataset = rows(splits.train)
        if arguments.dataloader_drop_last and len(dataset) < arguments.train_batch_size:
            raise NumValueError(f"dataloader_drop_last would drop all {len(dataset)} rows. Use a smaller batch.")
    reporter = Reporter(Path(arguments.output_dir), show_bar=not arguments.disable_tqdm)
    trainer = RecipeTrainer(
        model=model,
        args=arguments,
        processing_class=tokenizer,
        data_collator=Collator(padding_id(tokenizer)),
        train_dataset=dataset,
        eval_dataset=rows(splits.periodic) or None,
        callbacks=[reporter],
        periodic=splits.periodic,
        muon=splits.recipe.training.muon,
    )
    trainer.remove_callback(ProgressCallback)
    trainer.remove_callback(PrinterCallback)
    return trainer, reporter
