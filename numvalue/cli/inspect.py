"""`numvalue inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from numvalue.cli.shared import Plugins, Source, one_process
from numvalue.console import stderr
from numvalue.folders import claimed, unused


def command(
    run: Source,
    out: Annotated[Path, typer.Option(help="A new folder for the pictures.")],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Prompts and their answers. By default the run's own test set.")
    ] = None,
    tasks: Annotated[str | None, typer.Option(help="Only these tasks, with commas.")] = None,
    per_length: Annotated[int | None, typer.Option(min=1, help="Sample this many of each task and length.")] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Prompts answered at once.")] = 64,
    plugins: Plugins = None,
) -> None:
    """Draw what a model has learned about numbers. A plain model gets the pictures that apply to it."""
    from numvalue.cli.examples import load_with_examples
    from numvalue.eval.selection import select
    from numvalue.inspection import measures, pictures

    one_process("inspect")
    unused(out)
    examples, model, tokenizer = load_with_examples(run, data)
    examples = select(examples, tasks, None, None, per_length)
    with claimed(out):
        drawn = pictures.draw(measures.measure(model, tokenizer, examples, batch_size), out)
    for path, reason in drawn.items():
        if reason:
            stderr.print(f"No {path.name}: {reason}.")
        else:
            print(path)
