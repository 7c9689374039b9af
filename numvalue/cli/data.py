"""`numvalue data`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from numvalue.cli.shared import Plugins, one_process
from numvalue.cli.start import Command
from numvalue.console import stderr

app = typer.Typer(help="Write benchmark data.", no_args_is_help=True)


@app.command("nupa", cls=Command)
def command(
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new .json (official layout) or .jsonl file.")],
    tasks: Annotated[str, typer.Option(help="'base' (41), 'all' (53), or operations and names with commas.")] = "base",
    min_length: Annotated[int, typer.Option(help="The least length.")] = 1,
    max_length: Annotated[int, typer.Option(help="The greatest length.")] = 7,
    per_length: Annotated[int, typer.Option(help="Items of each task and length, where so many exist.")] = 10,
    split: Annotated[str, typer.Option(help="test, validation or train. They never share a prompt.")] = "test",
    seed: Annotated[int, typer.Option(help="Chooses the items within the split.")] = 0,
    sig: Annotated[str, typer.Option(help="official (with its wrong roundings) or correct.")] = "official",
    plugins: Plugins = None,
) -> None:
    """Write NUPA items."""
    from numvalue.data import Example, nupa
    from numvalue.data.nupa.generator import cells

    one_process("data")
    choices: dict[str, Any] = {"split": split, "sig": sig}  # checked by cells
    drawn = cells(tasks, min_length, max_length, per_length, seed=seed, **choices)
    count = 0

    def examples() -> Iterator[Example]:
        nonlocal count
        for cell in drawn:
            count += len(cell)
            yield from cell

    nupa.write(examples(), out)
    stderr.print(f"Wrote {count} items to {out}")
