"""`numvalue generate`."""

import re
from itertools import pairwise, takewhile
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

import numvalue
from numvalue.cli.shared import Plugins, Source, load, one_process
from numvalue.errors import NumValueError, shorten


class Command(TyperCommand):
    """Explains a prompt that starts with a minus, which the parser takes for an unknown option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for before, word in pairwise(["", *takewhile("--".__ne__, args)]):
            if re.match(r"-([\d.(]|[^=]* )", word) and before not in ("--max-new-tokens", "--plugin"):
                raise NumValueError(
                    f"{shorten(word)} starts with a minus, so it reads as an option. Put -- before the prompt, "
                    f"after any options: numvalue generate RUN -- {shorten(word)}"
                )
        return super().parse_args(ctx, args)


def command(
    run: Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Put -- before a prompt that starts with a minus.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 64,
    chat: Annotated[
        bool, typer.Option("--chat", help="Ask the prompt as a user's turn, in the chat template.")
    ] = False,
    plugins: Plugins = None,
) -> None:
    """Print what a model writes after a prompt."""
    one_process("generate")
    model, tokenizer = load(run)
    asked = [{"role": "user", "content": prompt}] if chat else prompt
    print(numvalue.complete(model, tokenizer, [asked], max_new_tokens=max_new_tokens)[0].strip())
