"""The public surface, one promise a line. To record additions: python tests/release/surface.py"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import typer
from pydantic import BaseModel
from torch import nn

RECORD = Path(__file__).with_name("surface.txt")
MODULES = ["", ".data", ".data.nupa", ".losses", ".memorisation", ".integrations.trl", ".integrations.lm_eval"]
MODULES += [".integrations.vllm"]
NOT_BUILT_BY_USERS = [
    "Batch",
    "Calculation",
    "CalculatorForCausalLM",
    "Digits",
    "NumValueError",
    "NumValueForCausalLM",
    "Number",
    "NumberDigits",
    "NumberDistribution",
    "Term",
]
NOT_FOR_USERS = ["self", "readable", "select", "decoding_step", "real", "lesson"]
WITH_OPTIONS = ["quantile", "mixture"]
MEMBERS = {
    "Batch": "digits",
    "CalculatorForCausalLM": "forward generate",
    "Digits": "mean",
    "Example": "from_messages",
    "ExpectedValueProcessor": "expected_value",
    "NumValueForCausalLM": "forward generate embed_numbers fit_numbers last_second_pass",
    "NumValueRegressor": "fit predict predict_interval save load",
    "Number": "value",
    "NumberDigits": "value",
    "NumberDistribution": "mean median quantile samples probabilities",
    "PromptEmbedder": "for_llm for_server",
    "Term": "forward default_weight replaces_cross_entropy",
}


def signature(name, function):
    """Each parameter's place, kind and default. A new one with a default adds a line, and changes none."""
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        kind = f"argument {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.kind.description
        if each.name not in NOT_FOR_USERS and each.kind is not each.VAR_POSITIONAL:
            yield f"{name}: {each.name}, {kind}" + ("" if each.default is each.empty else f" = {each.default!r}")


def names(module):
    for name in module.__all__:
        value, full = getattr(module, name), f"{module.__name__}.{name}"
        if isinstance(value, tuple):
            yield from (f"{full}: {each}" for each in value)
        else:
            yield from signature(full, value) if callable(value) and name not in NOT_BUILT_BY_USERS else [full]
        if dataclasses.is_dataclass(value) and name != "NumValueConfig":
            yield from (f"{full}.{field.name}" for field in dataclasses.fields(value))
        for member in MEMBERS.get(name, "").split():
            each = getattr(value, member)
            yield from signature(f"{full}.{member}", each) if callable(each) else [f"{full}.{member}"]


def flags(name, command):
    yield name
    for each in command.params:
        yield f"{name}: {' '.join(each.opts + each.secondary_opts)}" + (
            " required" if each.required else f" = {each.default!r}"
        )
    for word, each in getattr(command, "commands", {}).items():
        yield from flags(f"{name} {word}", each)


def keys(name, model):
    for key, field in model.model_fields.items():
        kinds = [field.annotation, *getattr(field.annotation, "__args__", ())]
        sections = [each for each in kinds if isinstance(each, type) and issubclass(each, BaseModel)]
        yield f"{name}.{key}" + ("" if sections or field.is_required() else f" = {field.default!r}")
        for section in sections:
            yield from keys(f"{name}.{key}", section)


def surface():
    from numvalue.baselines.table import RIVALS
    from numvalue.cli import app
    from numvalue.losses.base import TERMS
    from numvalue.modeling.parts.encoders import _ENCODERS
    from numvalue.modeling.parts.heads import _HEADS
    from numvalue.studies.study import Study
    from numvalue.training.recipe import Calculator, Recipe

    for module in MODULES:
        yield from names(import_module(f"numvalue{module}"))
    yield from flags("$ numvalue", typer.main.get_command(app))
    yield from keys("recipe", Recipe)
    yield from keys("method calculator", Calculator)
    yield from keys("study", Study)
    for name, rival in RIVALS.items():
        yield f"rival {name}"
        yield from keys(f"rival {name}", rival)
    for kind, table in (("loss", TERMS), ("encoder", _ENCODERS), ("head", _HEADS)):
        for name, cls in table.items():
            if cls.__module__.startswith("numvalue."):
                has_options = cls.__init__ is not nn.Module.__init__ if kind == "loss" else name in WITH_OPTIONS
                yield from signature(f"{kind} {name}", cls) if has_options else [f"{kind} {name}"]
    package = Path(import_module("numvalue").__file__).parent
    yield from sorted(f"built in: {path.relative_to(package).as_posix()}" for path in package.rglob("*.yaml"))


if __name__ == "__main__":
    RECORD.write_text("\n".join(surface()) + "\n", encoding="utf-8")
