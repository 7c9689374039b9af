"""`numvalue export` and `numvalue serve`."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Literal

import typer

from numvalue.cli.shared import Plugins, Source, load, one_process
from numvalue.console import stderr


class Engine(StrEnum):
    vllm = "vllm"


def export(
    run: Source,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder for the checkpoint.")],
    engine: Annotated[Engine | None, typer.Option("--for", help="Write what this engine needs.")] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16", "float16"] | None,
        typer.Option(help="For the backbone's weights. By default as they are stored."),
    ] = None,
    plugins: Plugins = None,
) -> None:
    """Save a checkpoint that stands alone, with any adapter merged into its backbone."""
    from numvalue.shipping.export import export

    one_process("export")
    export(run, out, vllm=engine is not None, dtype=dtype)
    stderr.print(f"Saved in {out}")


def serve(
    run: Source,
    host: Annotated[str, typer.Option(help="The address to listen on. By default only this machine.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port to listen on.")] = 8000,
    plugins: Plugins = None,
) -> None:
    """Start an OpenAI-compatible endpoint. The model's name there is RUN, as you typed it."""
    from numvalue.shipping import server

    one_process("serve")
    server.check_address(host, port)
    stderr.print(f"Loading {run}")
    server.serve(*load(run), run, host, port)
