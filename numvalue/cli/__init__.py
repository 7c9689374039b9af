"""The command line: each command parses, calls and prints."""

import logging
from pathlib import Path

import transformers
import typer

from numvalue import processes
from numvalue.cli import compare, data, evaluate, generate, inspect, ship, tables, train
from numvalue.cli.shared import stop
from numvalue.cli.tuning import tune_process
from numvalue.console import stderr
from numvalue.errors import NumValueError
from numvalue.folders import naming_full_disk

app = typer.Typer(
    help="Value-aware numbers for causal language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("train")(train.command)
app.command("eval")(evaluate.command)
app.command("generate", cls=generate.Command)(generate.command)
app.command("fit")(tables.fit)
app.command("predict")(tables.predict)
app.command("export")(ship.export)
app.command("serve")(ship.serve)
app.command("compare")(compare.command)
app.command("inspect")(inspect.command)
app.add_typer(data.app, name="data")


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if processes.is_main():
            stderr.print(("Warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())


_HANDLER = _ToStderr()


def main(arguments: list[str] | None = None) -> None:
    """Run a command. A user's mistake ends in one message and exit status 2."""
    if arguments is None:  # the process is our own
        tune_process()
    logger = logging.getLogger("numvalue")
    logger.setLevel(logging.INFO)
    logger.addHandler(_HANDLER)
    transformers.logging.disable_progress_bar()
    if not processes.is_main():
        transformers.logging.set_verbosity_error()
    try:
        with naming_full_disk(Path.cwd(), "Then run this command again."):
            app(arguments, prog_name="numvalue")
    except NumValueError as error:
        stop(f"Error: {error}", 2)
    except OSError as error:
        if error.filename is None:
            raise
        stop(f"Error: cannot use {error.filename}: {error.strerror}. Choose another path.", 2)
