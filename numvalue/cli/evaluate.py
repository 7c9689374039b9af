"""`numvalue eval`."""

from pathlib import Path
from typing import Annotated

import typer

import numvalue
from numvalue.cli.shared import AsJson, Plugins, Source, import_plugins, load, print_results
from numvalue.console import stderr
from numvalue.eval.report import PREDICTIONS_FILE
from numvalue.folders import next_free, unused


def command(
    run: Source,
    data: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="JSON Lines, CSV or official NUPA. By default the run's own test set."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="Where the predictions go. By default a new folder in RUN.")] = None,
    tasks: Annotated[str | None, typer.Option(help="Only these tasks, with commas; 'base' is NUPA's 41.")] = None,
    min_length: Annotated[int | None, typer.Option(help="Only items of this length or more.")] = None,
    max_length: Annotated[int | None, typer.Option(help="Only items of this length or less.")] = None,
    per_length: Annotated[int | None, typer.Option(min=1, help="Sample this many of each task and length.")] = None,
    prompt_column: Annotated[str, typer.Option(help="The prompts' column in --data.")] = "prompt",
    completion_column: Annotated[str, typer.Option(help="The answers' column in --data.")] = "completion",
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts answered at once.")] = 64,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Score a model by generating, and save every prediction. RUN may be any causal LM."""
    import_plugins(plugins)
    folder = unused(out) if out else next_free(Path(run if Path(run).is_dir() else "runs", "eval"))
    own = Path(run, PREDICTIONS_FILE)
    if data is not None:
        examples = numvalue.data.read(data, prompt_column=prompt_column, completion_column=completion_column)
    model, tokenizer = load(run)
    if data is None:
        stderr.print("Scoring the run's own test set." if own.is_file() else "Scoring NUPA's test split.")
        examples = numvalue.data.read(own) if own.is_file() else numvalue.data.nupa.generate()
    results = numvalue.evaluate(
        model,
        tokenizer,
        examples,
        tasks=tasks,
        min_length=min_length,
        max_length=max_length,
        per_length=per_length,
        batch_size=batch_size,
        out=folder,
    )
    print_results(results, as_json)
    stderr.print(f"Scored {results['items']} of {results['items_offered']} items. The predictions are in {folder}")
