"""`numvalue generate`."""

from typing import Annotated

import typer

import numvalue
from numvalue.cli.shared import Plugins, Source, import_plugins, load


def command(
    run: Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Put -- before a prompt that starts with a minus.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 64,
    plugins: Plugins = None,
) -> None:
    """Print what a model writes after a prompt."""
    import_plugins(plugins)
    model, tokenizer = load(run)
    print(numvalue.complete(model, tokenizer, [prompt], max_new_tokens=max_new_tokens)[0].strip())
