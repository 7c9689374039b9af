"""`numvalue compare`."""

from pathlib import Path
from typing import Annotated

import typer

from numvalue.cli.shared import MaxSteps, Plugins, Settings, one_process, overrides_of, stop
from numvalue.console import stderr
from numvalue.errors import NumValueError, suggest


def command(
    source: Annotated[str, typer.Argument(metavar="STUDY", help="A YAML file, or a built-in name such as paper.")],
    out: Annotated[Path, typer.Option(help="The folder for runs, results and the page. Studies may share one.")],
    only: Annotated[
        list[str] | None, typer.Option(metavar="METHOD", help="Train only this method. May be repeated.")
    ] = None,
    seeds: Annotated[
        list[int] | None,
        typer.Option("--seed", help="Train only this seed, the study's or a new one. May be repeated."),
    ] = None,
    max_steps: MaxSteps = None,
    settings: Settings = None,
    no_train: Annotated[bool, typer.Option("--no-train", help="Only write the page, from the results so far.")] = False,
    plugins: Plugins = None,
) -> None:
    """Train methods × seeds, skip finished runs, and write a table and plots."""
    from numvalue.studies import page, results, run, study
    from numvalue.training.interrupts import Interrupted

    one_process("compare")
    plan = study.load_study(source, seeds or ())
    for label in set(only or ()) - plan.methods.keys():
        raise NumValueError(f"The study has no method {label!r}. {suggest(label, plan.methods)}")
    trials = plan.trials(overrides_of(settings, max_steps))
    due = [trial for trial in trials if results.load(out, trial) is None]
    due = [trial for trial in due if trial.label in (only or plan.methods) and trial.seed in (seeds or plan.seeds)]
    try:
        failed = run.run_trials(due, out) if due and not no_train else {}
    except Interrupted as interrupt:
        stop("Stopped. The same command goes on from here.", interrupt.status)

    found: dict[str, dict[int, results.Result]] = {label: {} for label in plan.methods}
    for trial in trials:
        if result := results.load(out, trial):
            found[trial.label][trial.seed] = result
    if any(found.values()):
        name = Path(source).stem
        print(page.write_page(plan, found, out, name))
        stderr.print(f"Saved in {out / name}.md")
    elif no_train:
        raise NumValueError(f"{out} holds no result of this study. Check --out, or leave out --no-train.")
    if failed:
        raise NumValueError(f"{len(failed)} run(s) failed: {', '.join(failed)}. {next(iter(failed.values()))}")
