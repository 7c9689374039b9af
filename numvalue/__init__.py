"""Value-aware numbers for Hugging Face causal language models. `docs/reference.md` lists what is public."""

from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig, AutoModelForCausalLM

from numvalue import data, losses, memorisation
from numvalue.attach import attach
from numvalue.baselines.model import RivalForCausalLM
from numvalue.calculator.attach import attach_calculator
from numvalue.calculator.mixture import Calculation
from numvalue.calculator.model import CalculatorForCausalLM
from numvalue.errors import NumValueError
from numvalue.loading import load
from numvalue.lora.config import lora_config
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.new_parts_only import warm_up
from numvalue.modeling.numbers.digits import NumberDigits
from numvalue.modeling.parts.encoders import register_encoder
from numvalue.modeling.parts.heads import register_head
from numvalue.numerals import Number, find_numbers
from numvalue.tokenization.digits import split_digits
from numvalue.tokenization.vocabulary import build_tokenizer

if TYPE_CHECKING:
    from numvalue.eval.runner import evaluate
    from numvalue.inference.complete import complete
    from numvalue.inference.distribution import NumberDistribution, predict_numbers
    from numvalue.inference.explain import explain
    from numvalue.inference.scoring import perplexity, score
    from numvalue.tabular.regressor import NumValueRegressor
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

for _model in (NumValueForCausalLM, CalculatorForCausalLM, RivalForCausalLM):
    AutoConfig.register(_model.config_class.model_type, _model.config_class, exist_ok=True)
    AutoModelForCausalLM.register(_model.config_class, _model, exist_ok=True)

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


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'numvalue' has no attribute {name!r}")
    return getattr(import_module(f"numvalue.{_LAZY[name]}"), name)
