"""`load`: a model and its tokenizer, from whatever numvalue has stored."""

import os
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, CONFIG_NAME

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.model import CalculatorForCausalLM
from numvalue.devices import keep_first_loaded, keep_loaded
from numvalue.errors import NumValueError
from numvalue.lora.restore import load_adapter
from numvalue.losses.composite import Composite
from numvalue.modeling.configuration import has_num_token
from numvalue.modeling.options import refuse_fixed, refuse_mistyped
from numvalue.numerals import NUM_TOKEN
from numvalue.pretrained import (
    Source,
    backbone_tokenizer,
    find_file,
    load_model,
    load_tokenizer,
    loading,
    note_weights,
    origin,
    refuse_loading_info,
    shipped,
)


def load(
    source: str | os.PathLike[str],
    *,
    backbone: PreTrainedModel | str | os.PathLike[str] | None = None,
    calculator: bool = True,
    **options: Any,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer of a checkpoint, a run folder, a LoRA adapter or a hub id. Plain models load too.

    `options` (`dtype`, `device_map`, `revision`, `token`, ...) go to `from_pretrained`. An adapter gives a
    `peft.PeftModel` over the backbone that it names, or over `backbone`. `revision` is always that of `source`.
    With `calculator=False`, a model with a calculator head comes without it.
    """
    source = shipped(source)
    if _is_calculator(source, **options):
        return _load_calculator(source, backbone, calculator, options)
    if not calculator:
        raise NumValueError(f"{source} has no calculator head to take off. Leave out calculator=False.")
    refuse_fixed("load", options)
    refuse_mistyped("load", options)
    Composite(options.get("losses"), options.get("cross_entropy"))  # a mistyped name would pass for a stored one
    if adapter := find_file(source, ADAPTER_CONFIG_NAME, **options):
        model, tokenizer = load_adapter(source, adapter, backbone, options)
    elif backbone is not None:
        raise NumValueError(f"backbone= is for adapters, and {source} has no {ADAPTER_CONFIG_NAME}. Leave it out.")
    else:
        model, tokenizer = load_model(source, **options), load_tokenizer(source, **options)
        origin(model).tokenizer = tokenizer
        note_weights(model)
    if has_num_token(model.config) and model.config.num_token_id not in tokenizer.encode("1"):
        raise NumValueError(
            f"The tokenizer in {source} does not write {NUM_TOKEN}, so the model would see no values. "
            "Save the tokenizer that attach returned, without adding that token again."
        )
    return model, tokenizer


def _is_calculator(source: Source, **options: Any) -> bool:
    path = find_file(source, CONFIG_NAME, **options)
    return path is not None and f'"{CalculatorConfig.model_type}"'.encode() in path.read_bytes()


def _load_calculator(source: Source, backbone: Any, with_head: bool, options: dict[str, Any]) -> tuple[Any, Any]:
    refuse_loading_info(options)
    with loading("model", source):
        model = CalculatorForCausalLM.from_pretrained(source, backbone=backbone, **options)
    keep_first_loaded(model)
    keep_loaded(model.calculator_head)
    if find_file(source, "tokenizer_config.json", **options):
        tokenizer = load_tokenizer(source, alone=True, **options)
    else:  # the backbone's, which a calculator leaves as it is
        tokenizer = backbone_tokenizer(model.backbone, options)
    model.backbone.generation_config = model.generation_config
    return model if with_head else model.backbone.requires_grad_(), tokenizer
