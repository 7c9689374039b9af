"""`numvalue export` and `numvalue serve`."""

from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated

import transformers
import typer

from numvalue.cli.shared import Plugins, Source, import_plugins, one_process
from numvalue.console import stderr
from numvalue.shipping import export as exporting


class Engine(StrEnum):
    vllm = "vllm"


def export(
    run: Source,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the checkpoint.")],
    engine: Annotated[Engine | None, typer.Option("--for", help="Write what this engine needs.")] = None,
    plugins: Plugins = None,
) -> None:
    """Save a checkpoint that stands alone, with any adapter merged into its backbone."""
    one_process("export")
    exporting.export(run, out, vllm=engine is not None)
    stderr.print(f"Saved in {out}")


def serve(
    run: Source,
    host: Annotated[str, typer.Option(help="The address to listen on. By default only this machine.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    plugins: Plugins = None,
) -> None:
    """Start an OpenAI-compatible endpoint. The model's name there is RUN, as you typed it."""
    from numvalue.shipping import server  # it needs an extra

    one_process("serve")
    server.serve(run, host, port, partial(_prepare, plugins))


def _prepare(plugins: list[str] | None) -> None:
    transformers.logging.disable_progress_bar()
    import_plugins(plugins)
