"""The command line: each command parses, calls and prints.

A file here imports torch, and whatever needs it, only inside its functions. So `--help` answers at once.
"""

import logging
from pathlib import Path
from typing import Annotated

import typer

import numvalue
from numvalue.cli import compare, data, evaluate, generate, inspect, ship, tables, train
from numvalue.cli.shared import stop
from numvalue.cli.start import Command
from numvalue.console import stderr
from numvalue.errors import NumValueError
from numvalue.folders import naming_full_disk

app = typer.Typer(
    help="Value-aware numbers for causal language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train", cls=Command)(train.command)
app.command("eval", cls=Command)(evaluate.command)
app.command("generate", cls=generate.PromptCommand)(generate.command)
app.command("fit", cls=Command)(tables.fit)
app.command("predict", cls=Command)(tables.predict)
app.command("export", cls=Command)(ship.export)
app.command("serve", cls=Command)(ship.serve)
app.command("compare", cls=Command)(compare.command)
app.command("inspect", cls=Command)(inspect.command)
app.add_typer(data.app, name="data")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"numvalue {numvalue.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version and exit.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from numvalue import processes

        if processes.is_main():
            stderr.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


_HANDLER = _ToStderr()


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and exit status 2."""
    logger = logging.getLogger("numvalue")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    try:
        with naming_full_disk(Path.cwd(), "Then run this command again."):
            app(arguments, prog_name="numvalue", obj={"owns_process": arguments is None})
    except NumValueError as error:
        stop(f"Error: {error}", 2)
    except OSError as error:
        if error.filename is None:
            raise
        stop(f"Error: cannot use {error.filename}: {error.strerror}. Choose another path.", 2)
