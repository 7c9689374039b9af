"""`numvalue generate`."""

import re
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Annotated, Any

import typer

import numvalue
from numvalue.cli.shared import Plugins, Source, load, one_process
from numvalue.cli.start import Command
from numvalue.errors import NumValueError, shorten

_BUDGET = "The most tokens to write. By default a calculator gets more, by the prompt's length."


class PromptCommand(Command):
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
    context: typer.Context,
    run: Source,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="Put -- before a prompt that starts with a minus.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help=_BUDGET)] = 64,
    chat: Annotated[bool, typer.Option("--chat", help="Ask the prompt as a user's turn, in the template.")] = False,
    no_chat: Annotated[bool, typer.Option("--no-chat", help="Give the bare prompt, however it was trained.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Also list each number that a calculator wrote.")] = False,
    calculator: Annotated[bool, typer.Option(help="With a calculator's head, or as a control without.")] = True,
    plugins: Plugins = None,
) -> None:
    """Print what a model writes after a prompt."""
    from numvalue.calculator.configuration import CalculatorConfig
    from numvalue.cli.examples import asks_in_chat, trained_on
    from numvalue.pretrained import load_config

    one_process("generate")
    model, tokenizer = load(run, calculator=calculator)
    config = model.config if calculator else load_config(run)
    calculates = isinstance(config, CalculatorConfig)
    as_turn = chat or (not no_chat and asks_in_chat(config, trained_on(Path(run))))
    asked, budget = [{"role": "user", "content": prompt}] if as_turn else prompt, max_new_tokens
    if calculates and getattr(context.get_parameter_source("max_new_tokens"), "name", "") == "DEFAULT":
        budget = 128 + 4 * len(prompt)  # for the operands and their product
    if not explain:
        return print(numvalue.complete(model, tokenizer, [asked], max_new_tokens=budget)[0].strip())
    text, calculations = numvalue.explain(model, tokenizer, [asked], max_new_tokens=budget)[0]
    print(
        text.strip(), "", *(list(map(str, calculations)) or ["The calculator wrote no number of this reply."]), sep="\n"
    )
