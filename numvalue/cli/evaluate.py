"""`numvalue eval`."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

import numvalue
from numvalue.cli.shared import AsJson, Plugins, Source, import_plugins, load, print_results
from numvalue.console import stderr
from numvalue.data import Example
from numvalue.data.example import as_chat
from numvalue.data.files import MissingColumn
from numvalue.eval import processes
from numvalue.eval.report import PREDICTIONS_FILE
from numvalue.folders import next_free, unused

logger = logging.getLogger(__name__)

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
    import_plugins(plugins)
    processes.join()
    default = Path(run if Path(run).is_dir() else "runs", "eval")
    folder = processes.on_main(lambda: unused(out) if out else next_free(default))
    own = Path(run, PREDICTIONS_FILE)
    with processes.together():
        trained = {} if data is None and own.is_file() else _trained_on(Path(run))  # its own rows say what they are
        if data is not None:
            examples = _read(data, trained, prompt_column=prompt_column, completion_column=completion_column)
        model, tokenizer = load(run)
        if data is None:
            logger.info("Scoring the run's own test set." if own.is_file() else "Scoring NUPA's test split.")
            examples = numvalue.data.read(own) if own.is_file() else numvalue.data.nupa.generate()
        if trained.get("chat") if chat is None else chat:
            examples = list(map(as_chat, examples))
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
    if processes.is_main():
        print_results(results, as_json)
        stderr.print(f"Scored {results['items']} of {results['items_offered']} items. The predictions are in {folder}")


def _read(path: Path, trained: dict[str, Any], **asked: str | None) -> list[Example]:
    """Columns that are not asked for have the names that the run trained with, or else the usual ones."""
    given = {key: name for key, name in asked.items() if name is not None}
    own = {key: trained[key] for key in asked if key in trained}
    try:
        return numvalue.data.read(path, **{**own, **given})
    except MissingColumn as error:
        with suppress(MissingColumn):
            return numvalue.data.read(path, **given)
        raise error


def _trained_on(run: Path) -> dict[str, Any]:
    """The `data` section of the recipe that a run or one of its checkpoints comes from, if it is one."""
    from numvalue.training.recipe_files import load_recipe
    from numvalue.training.record import RECIPE_FILE, RUN_FILE

    run = run.parent if run.name.startswith("checkpoint-") else run
    if not ((run / RECIPE_FILE).is_file() and (run / RUN_FILE).is_file()):
        return {}
    return load_recipe(run / RECIPE_FILE).data.model_dump()
