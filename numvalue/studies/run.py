"""Training the trials that have no result yet. Several processes may work in one folder."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from filelock import FileLock, Timeout

from numvalue.data.records import parsing_once
from numvalue.errors import NumValueError
from numvalue.eval.runner import evaluate
from numvalue.folders import in_use
from numvalue.studies import results
from numvalue.studies.study import Trial
from numvalue.training.logs import logged
from numvalue.training.recipe_files import load_recipe
from numvalue.training.record import stored_recipe
from numvalue.training.run import run_recipe
from numvalue.training.text_job import trains_on_text

logger = logging.getLogger(__name__)


def run_trials(trials: Sequence[Trial], folder: Path) -> dict[str, NumValueError]:
    """Returns why each failed trial failed. One that diverges does not hold up the others."""
    runs = folder / "runs"
    if not runs.exists():
        runs.mkdir(parents=True, exist_ok=True)
        (runs / ".gitignore").write_text("*\n", encoding="utf-8")
    failed = {}
    for number, trial in enumerate(trials, 1):
        with suppress(Timeout), FileLock(runs / f"{trial.name}.lock", timeout=0):
            if results.path_of(folder, trial).exists():
                continue
            logger.info("Run %d of %d: %s, seed %d.", number, len(trials), trial.label, trial.seed)
            try:
                results.save(folder, trial, _measure(trial, runs / trial.name))
            except NumValueError as error:
                logger.warning("%s failed. %s", trial.name, error)
                failed[trial.name] = error
    return failed


@parsing_once()
def _measure(trial: Trial, out: Path) -> results.Result:
    if trains_on_text(trial.recipe):
        raise NumValueError("compare scores answers, and raw text has none. Train each method with numvalue train.")
    settings, sources = results.settings_of(trial), results.sources_of(trial)  # a file may change during the run
    resumed, wall, core = in_use(out), time.perf_counter(), time.process_time()
    if resumed and load_recipe(stored_recipe(out)) != trial.recipe:  # `train` would let it go on to another length
        raise NumValueError(f"{out} was started with other settings. Delete that folder, or restore them.")
    run = run_recipe(trial.recipe.model_dump(mode="json"), out, resume=resumed, in_study=True)
    wall, core = time.perf_counter() - wall, time.process_time() - core
    assert run.results is not None
    longer = None
    if trial.longer:
        longer = evaluate(run.model, run.tokenizer, trial.longer.examples(trial.recipe))["predictions"]
    log = logged(out)
    return results.Result(
        settings=settings,
        sources=sources,
        versions={name: version(name) for name in ("numvalue", "torch", "transformers")},
        steps=log[-1]["step"],
        parameters=run.model.num_parameters(),
        trained_parameters=run.model.num_parameters(only_trainable=True),
        seconds=None if resumed else round(wall, 1),
        core_seconds=None if resumed else round(core, 1),
        curve={entry["step"]: entry["eval_exact_match"] for entry in log if "eval_exact_match" in entry},
        test=results.Scores.of(run.results["predictions"]),
        longer=None if longer is None else results.Scores.of(longer),
        hard=run.results.get("hard", {}).get("exact_match"),
    )
