"""`train`: from a recipe to a run folder."""

import logging
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, set_seed

from numvalue import processes
from numvalue.data.records import parsing_once
from numvalue.eval import report
from numvalue.folders import next_free, reserved, unused
from numvalue.migrations import rename_old_keys
from numvalue.training import before, checkpoints, record
from numvalue.training.arguments import build_arguments, connect
from numvalue.training.calculator_job import CalculatorJob
from numvalue.training.checkpoints import Start, find_start
from numvalue.training.interrupts import Interrupts
from numvalue.training.logs import Reporter, logged, write_log
from numvalue.training.models import reopen
from numvalue.training.prompt_job import PromptJob
from numvalue.training.recipe import Recipe
from numvalue.training.recipe_files import DEFAULT_RECIPE, RecipeSource, built_in_name, load_recipe
from numvalue.training.resume_recipe import source_of
from numvalue.training.run_trainer import Job, RunTrainer
from numvalue.training.text_job import TextJob, trains_on_text

logger = logging.getLogger(__name__)

_IN_USE = "Choose another --out, or add --resume to go on with the run in it."


@dataclass(frozen=True)
class Run:
    """A finished run. `results` are what `results.json` has, with any predictions, or None if nothing is held out."""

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
    """Train, save and score. Under a launcher, every process makes this call and gets the same run.

    Args:
        recipe: a built-in name, a YAML file or a dict. By default `nupa-quick`, or the resumed run's own.
        out: a folder that is not in use. By default a new one under `runs/`.
        overrides: values by dotted key, such as `{"training.max_steps": 100}`.
        resume: go on from the last whole checkpoint in `out`. A run of a built-in recipe keeps its stored one.
    """
    return run_recipe(recipe, out, overrides, resume=resume, in_study=False)


@parsing_once()
def run_recipe(
    recipe: RecipeSource | None,
    out: str | os.PathLike[str] | None,
    overrides: Mapping[str, Any] | None = None,
    *,
    resume: bool,
    in_study: bool,
) -> Run:
    """`train`. A run `in_study` skips the longer lengths and the untouched model: a study has its own of both."""
    source = source_of(recipe, out, resume)
    settings = load_recipe(source, overrides)
    connect(settings)
    folder, begun = processes.on_main(lambda: _folder(recipe, out, resume))
    interrupts = Interrupts(record.resume_command(folder, processes.count()))

    # Everything that can be refused comes before the first write.
    with processes.together():
        job = _job(settings, in_study)
        arguments = build_arguments(settings, folder, evaluates=bool(job.periodic))
    start = processes.on_main(lambda: find_start(folder, settings, arguments) if begun else Start())
    with processes.together():
        set_seed(arguments.seed)
        if start.weights is None:
            model, tokenizer = job.build_model()
        else:
            model, tokenizer = reopen(settings, start.weights)
            if settings.method.name == "places":
                model.register_load_state_dict_pre_hook(rename_old_keys)
        trainer = RunTrainer(model, tokenizer, arguments, job, interrupts)
        start.check(folder, last_step := trainer.batches.last_step)
    if recipe is not None and source is not recipe:
        logger.info("Going on with the recipe stored in %s: the built-in %s may have changed since.", source, recipe)
    if 0 < start.step < last_step != start.planned_steps and "constant" not in arguments.lr_scheduler_type:
        logger.warning(
            "The steps so far had the learning rates of a run of %d steps, so this one will differ from an unbroken "
            "one of %d. To extend runs exactly, use training.lr_scheduler_type: constant.",
            start.planned_steps,
            last_step,
        )
    if settings.warmup_steps >= last_step:
        logger.warning("method.warmup_steps covers the whole run, so only numvalue's own parts will be trained.")
    repository = processes.on_main(lambda: record.open_repository(settings))

    with ExitStack() as stack:
        stack.enter_context(interrupts.handled())
        stack.enter_context(record.watching_disk(folder))
        with processes.together():
            if processes.is_main():
                stack.enter_context(reserved(folder))
                _begin(folder, settings, arguments.seed, start, begun, built_in_name(recipe or source))
        trained = f"{model.num_parameters(only_trainable=True):,}"
        logger.info("Training %s parameters in %s, from step %d.", trained, folder, start.step)
        if start.step < last_step:
            model, step, best = _fit(trainer, start), trainer.state.global_step, trainer.state.best_model_checkpoint
        else:
            step = start.step
            trainer.rotate(best := start.best(folder))
        saved_step = step
        if trainer.ends_with_best and best:
            saved_step = checkpoints.step_of(Path(best))
            model = model.cpu()  # to make room on the device
            model = reopen(settings, Path(best))[0]
        model.to(arguments.device)
        trainer.check_outputs(model.eval(), step)
        vars(model.config).pop("use_cache", None)  # Trainer turns it off, even where only a nested config has it
        model.config.get_text_config().use_cache = True
        if start.weights != folder:
            processes.on_main(lambda: record.save_model(folder, model, tokenizer))
        interrupts.stop_deferring()

        with trainer.accelerator.autocast():
            size = arguments.per_device_eval_batch_size
            results = job.score(model, tokenizer, size, folder, trainer.batches.reached(saved_step))
            if settings.backbone.pretrained and not in_study:
                compared = before.compare(job, model, tokenizer, size, tested=results is not None)
                if results is None:
                    logger.info("%s", "\n".join(report.against_untouched(compared)))
                else:
                    results |= compared
        if results is not None:
            processes.on_main(lambda: report.save(results, folder))
        processes.on_main(lambda: record.write_card(folder, settings, step, results))
        if repository is not None:
            processes.on_main(lambda: record.push(folder, settings, repository))
    return Run(folder, model, tokenizer, results)


def _job(recipe: Recipe, in_study: bool) -> Job:
    if recipe.method.name == "calculator":
        return CalculatorJob(recipe)
    return TextJob(recipe) if trains_on_text(recipe) else PromptJob(recipe, longer=not in_study)


def _folder(recipe: RecipeSource | None, out: str | os.PathLike[str] | None, resume: bool) -> tuple[Path, bool]:
    """The run's folder, and whether the run has begun in it."""
    if out is None:
        name = "run" if isinstance(recipe, Mapping) else Path(recipe or DEFAULT_RECIPE).stem
        return next_free(Path("runs", name)), False
    if not resume:
        return unused(out, _IN_USE), False
    if not (begun := record.has_begun(Path(out))):
        logger.warning("%s holds no run to resume, so the recipe starts there.", out)
    return Path(out), begun


def _begin(folder: Path, recipe: Recipe, seed: int, start: Start, begun: bool, built_in: str | None) -> None:
    if not begun:
        unused(folder, _IN_USE)  # another run may have taken it while this one loaded
    checkpoints.sweep(folder)
    record.start(folder, recipe, seed, record.built_in(folder, unknown=built_in) if begun else built_in)
    write_log(folder, [entry for entry in logged(folder) if entry["step"] <= start.step])


def _fit(trainer: RunTrainer, start: Start) -> PreTrainedModel:
    if not processes.is_main():
        return trainer.fit_from(start.checkpoint)
    reporter = Reporter(Path(trainer.args.output_dir), show_bar=not trainer.args.disable_tqdm)
    trainer.add_callback(reporter)
    with reporter.bar:
        return trainer.fit_from(start.checkpoint)
