"""Value-aware numbers for Hugging Face causal language models. `docs/reference.md` lists what is public."""

import os
import sys
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from numvalue import data, losses, memorisation
    from numvalue.attach import attach
    from numvalue.calculator.attach import attach_calculator
    from numvalue.calculator.mixture import Calculation
    from numvalue.calculator.model import CalculatorForCausalLM
    from numvalue.errors import NumValueError
    from numvalue.eval.runner import evaluate
    from numvalue.inference.complete import complete
    from numvalue.inference.distribution import NumberDistribution, predict_numbers
    from numvalue.inference.explain import explain
    from numvalue.inference.scoring import perplexity, score
    from numvalue.loading import load
    from numvalue.lora.config import lora_config
    from numvalue.modeling.configuration import NumValueConfig
    from numvalue.modeling.model import NumValueForCausalLM
    from numvalue.modeling.new_parts_only import warm_up
    from numvalue.modeling.numbers.digits import NumberDigits
    from numvalue.modeling.parts.encoders import register_encoder
    from numvalue.modeling.parts.heads import register_head
    from numvalue.numerals import Number, find_numbers
    from numvalue.tabular.regressor import NumValueRegressor
    from numvalue.tokenization.digits import split_digits
    from numvalue.tokenization.vocabulary import build_tokenizer
    from numvalue.training.run import train

__version__ = version("numvalue")
__all__ = [
    "Calculation",
    "CalculatorForCausalLM",
    "NumValueConfig",
    "NumValueError",
    "NumValueForCausalLM",
    "Number",
    "NumberDigits",
    "NumberDistribution",
    "attach",
    "attach_calculator",
    "build_tokenizer",
    "complete",
    "data",
    "evaluate",
    "explain",
    "find_numbers",
    "load",
    "lora_config",
    "losses",
    "memorisation",
    "perplexity",
    "predict_numbers",
    "register_encoder",
    "register_head",
    "score",
    "split_digits",
    "train",
    "warm_up",
]
if find_spec("sklearn"):  # or else `import *` would need the tables extra
    __all__ += ["NumValueRegressor"]

# Where each name is. These come with the package.
_CORE = {
    "Calculation": "calculator.mixture",
    "CalculatorForCausalLM": "calculator.model",
    "NumValueConfig": "modeling.configuration",
    "NumValueError": "errors",
    "NumValueForCausalLM": "modeling.model",
    "Number": "numerals",
    "NumberDigits": "modeling.numbers.digits",
    "attach": "attach",
    "attach_calculator": "calculator.attach",
    "build_tokenizer": "tokenization.vocabulary",
    "find_numbers": "numerals",
    "load": "loading",
    "lora_config": "lora.config",
    "register_encoder": "modeling.parts.encoders",
    "register_head": "modeling.parts.heads",
    "split_digits": "tokenization.digits",
    "warm_up": "modeling.new_parts_only",
}
# Imported on first use: loading a checkpoint needs none of them.
_LAZY = {
    "NumValueRegressor": "tabular.regressor",
    "NumberDistribution": "inference.distribution",
    "complete": "inference.complete",
    "evaluate": "eval.runner",
    "explain": "inference.explain",
    "perplexity": "inference.scoring",
    "predict_numbers": "inference.distribution",
    "score": "inference.scoring",
    "train": "training.run",
}


def _import_core() -> None:
    """Also tells the Auto classes of our models. It takes seconds, since torch and transformers come along."""
    from transformers import AutoConfig, AutoModelForCausalLM

    from numvalue import data, losses, memorisation  # noqa: F401
    from numvalue.baselines.model import RivalForCausalLM

    core = {name: getattr(import_module(f"numvalue.{home}"), name) for name, home in _CORE.items()}
    globals().update(core)
    for model in (core["NumValueForCausalLM"], core["CalculatorForCausalLM"], RivalForCausalLM):
        AutoConfig.register(model.config_class.model_type, model.config_class, exist_ok=True)
        AutoModelForCausalLM.register(model.config_class, model, exist_ok=True)


def _is_the_command() -> bool:
    """Whether this process is `numvalue ...` or `python -m numvalue ...`, and so nobody's own program."""
    program = sys.argv[0] if sys.argv else ""
    if program == "-m":  # while Python looks for that module, whose name stands right before its arguments
        program = sys.orig_argv[-len(sys.argv) :][0].removeprefix("-m")
    return os.path.basename(program) in ("numvalue", "numvalue.exe")


def __getattr__(name: str) -> Any:
    if name in _CORE:  # in a worker that the command has spawned
        _import_core()
        return globals()[name]
    if name not in _LAZY:
        raise AttributeError(f"module 'numvalue' has no attribute {name!r}")
    return getattr(import_module(f"numvalue.{_LAZY[name]}"), name)


if not _is_the_command():  # which does it once its arguments are read, so that --help need not wait
    _import_core()
