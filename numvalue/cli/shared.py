"""What several commands share."""

import json
import sys
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

import numvalue
from numvalue.console import stderr
from numvalue.errors import NumValueError

Source = Annotated[
    str, typer.Argument(metavar="RUN", help="A run folder, a checkpoint, a hub id, or smollm2-calculator.")
]
_PLUGIN = "Import this module or .py file first. May be repeated."
Plugins = Annotated[list[str] | None, typer.Option("--plugin", metavar="MODULE", help=_PLUGIN)]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe. May be repeated."),
]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="Short for --set training.max_steps=N.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the results as JSON, in place of the table.")]


def overrides_of(settings: list[str] | None, max_steps: int | None) -> dict[str, Any]:
    from numvalue.training.recipe_files import parse_override

    overrides = dict(map(parse_override, settings or ()))
    return overrides if max_steps is None else {**overrides, "training.max_steps": max_steps}


def load(source: str, **options: Any) -> tuple[Any, Any]:
    """The model, on the accelerator if there is one, and its tokenizer."""
    from numvalue import processes

    model, tokenizer = numvalue.load(source, **options)
    return model.to(processes.accelerator() or "cpu"), tokenizer


def stop(message: str, status: int) -> NoReturn:
    """End every process, with one message in all."""
    from numvalue import processes

    processes.say_once(lambda: stderr.print(message))
    sys.exit(status)


def one_process(command: str) -> None:
    from numvalue import processes

    if processes.count() > 1:
        raise NumValueError(f"numvalue {command} runs in one process. Start it without torchrun or accelerate launch.")


def print_results(results: dict[str, Any], as_json: bool) -> None:
    from numvalue.eval import hard, lengths, report

    if as_json:
        return print(json.dumps(report.without_predictions(results), indent=2))
    if "predictions" not in results:
        print(report.headline(results))
    else:
        by_length = any(results.get("trained_lengths", ())) and not report.are_word_problems(results)
        if not by_length or len(results["by_task"]) > 1:  # else it says the same as the table by length
            Console().print(report.table(results))
        print(report.headline(results))
        if by_length:
            Console().print("", lengths.table(results))
        if results.get("hard", {}).get("items"):
            Console().print(hard.table(results["hard"]))
    for line in report.against_untouched(results):
        print(line)
