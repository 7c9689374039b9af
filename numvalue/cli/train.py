"""`numvalue train`."""

from pathlib import Path
from random import Random
from typing import Annotated

import typer

import numvalue
from numvalue.cli.shared import AsJson, MaxSteps, Plugins, Settings, overrides_of, print_results, stop
from numvalue.console import stderr

_SHOWN = 5


def command(
    recipe: Annotated[
        str | None,
        typer.Argument(metavar="[RECIPE]", help="A YAML file or a built-in name. By default nupa-quick."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The run's folder. By default a new one under runs/.")] = None,
    max_steps: MaxSteps = None,
    settings: Settings = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on from the last checkpoint in --out.")] = False,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Train a model by a recipe, save it and score it."""
    from numvalue import processes
    from numvalue.training.interrupts import Interrupted

    try:
        run = numvalue.train(recipe, out=out, overrides=overrides_of(settings, max_steps), resume=resume)
    except Interrupted as interrupt:
        if interrupt.at_once:  # the other processes may be anywhere, so do not wait for them
            if processes.is_main():
                stderr.print(str(interrupt))
            raise typer.Exit(interrupt.status) from None
        stop(str(interrupt), interrupt.status)
    if not processes.is_main():
        return
    if predictions := (run.results or {}).get("predictions"):
        stderr.print("Some of its answers, drawn at random:")
        for record in Random(0).sample(predictions, min(_SHOWN, len(predictions))):
            verdict = "right" if record["exact_match"] else f"wrong: it is {record['completion'].strip()!r}"
            stderr.print(f"  {record['prompt']!r}\n    -> {record['generated'].strip()!r} ({verdict})")
    if run.results is not None:
        print_results(run.results, as_json)
    stderr.print(f"Saved in {run.folder}")
