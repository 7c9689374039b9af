"""What several commands share."""

import importlib
import json
import sys
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

import numvalue
from numvalue import processes
from numvalue.console import stderr
from numvalue.errors import NumValueError, explaining
from numvalue.eval import lengths, report


def import_plugins(plugins: list[str] | None) -> list[str] | None:
    """Import each module, looking in the current folder too, or each `.py` file."""
    for plugin in plugins or ():
        path = Path(plugin)
        folder, name = (path.parent, path.stem) if path.suffix == ".py" else (Path(), plugin)
        sys.path.insert(0, str(folder.absolute()))
        remedy = "Name a .py file, or a module that is installed or lies in the current folder."
        with explaining(f"Cannot import the plugin {plugin}:", remedy, ModuleNotFoundError):
            importlib.import_module(name)
    return plugins  # as a callback, it gives the option its value


Source = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, a checkpoint, a hub id, or smollm2-calculator.")
]
_PLUGIN = "Import this module or .py file first. May be repeated."
Plugins = Annotated[list[str] | None, typer.Option("--plugin", metavar="MODULE", help=_PLUGIN, callback=import_plugins)]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. May be repeated."),
]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="Short for --set training.max_steps=N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON, in place of the table.")]


def overrides_of(settings: list[str] | None, max_steps: int | None) -> dict[str, Any]:
    from numvalue.training.recipe_files import parse_override  # the other commands need no Trainer

    overrides = dict(map(parse_override, settings or ()))
    return overrides if max_steps is None else {**overrides, "training.max_steps": max_steps}


def load(source: str, **options: Any) -> tuple[Any, Any]:
    """The model, on the accelerator if there is one, and its tokenizer."""
    model, tokenizer = numvalue.load(source, **options)
    return model.to(processes.accelerator() or "cpu"), tokenizer


def stop(message: str, status: int) -> NoReturn:
    """End every process, with one message in all."""
    processes.say_once(lambda: stderr.print(message))
    sys.exit(status)


def one_process(command: str) -> None:
    if processes.count() > 1:
        raise NumValueError(f"numvalue {command} runs in one process. Start it without torchrun or accelerate launch.")


def print_results(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        return print(json.dumps(report.without_predictions(results), indent=2))
    if "predictions" not in results:
        print(report.headline(results))
    else:
        Console().print(report.table(results))
        print(report.headline(results))
        if "longer" in results:
            Console().print("", lengths.table(results))
    for line in report.against_untouched(results):
        print(line)
