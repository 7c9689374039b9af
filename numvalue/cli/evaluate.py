"""`numvalue eval`."""

from pathlib import Path
from typing import Annotated

import typer

import numvalue
from numvalue import processes
from numvalue.cli.examples import load_with_examples
from numvalue.cli.shared import AsJson, Plugins, Source, print_results
from numvalue.cli.tables import print_scores
from numvalue.console import stderr
from numvalue.errors import NumValueError
from numvalue.folders import new_folder, unused
from numvalue.pretrained import REGRESSOR_FILE

_OWN = "By default the run's own, or else"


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
    prompt_column: Annotated[str | None, typer.Option(help=f"The prompts' column in --data. {_OWN} prompt.")] = None,
    completion_column: Annotated[
        str | None, typer.Option(help=f"The answers' column in --data. {_OWN} completion.")
    ] = None,
    chat: Annotated[
        bool | None, typer.Option(help="Ask each prompt as a user's turn, in the chat template. By default as trained.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts answered at once.")] = 64,
    as_json: AsJson = False,
    plugins: Plugins = None,
) -> None:
    """Score a model by generating, and save every prediction. RUN may be any causal LM."""
    if Path(run, REGRESSOR_FILE).exists():
        from numvalue.tabular.run import score_file

        if any((out, tasks, min_length, max_length, per_length, prompt_column, completion_column, chat)):
            raise NumValueError(f"{run} holds a table's models. For those, eval takes only --data and --json.")
        return print_scores(score_file(Path(run), data), as_json)
    processes.join()
    default = Path(run if Path(run).is_dir() else "runs", "eval")
    with processes.together():
        if out:
            unused(out)
        columns = {"prompt_column": prompt_column, "completion_column": completion_column}
        examples, model, tokenizer = load_with_examples(run, data, chat, **columns)
    folder = out or processes.on_main(lambda: new_folder(default))
    try:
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
            sharded=True,
        )
    except NumValueError:
        if not out and processes.is_main():
            folder.rmdir()
        raise
    if processes.is_main():
        print_results(results, as_json)
        stderr.print(f"Scored {results['items']} of {results['items_offered']} items. The predictions are in {folder}")
