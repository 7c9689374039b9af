"""`attach` and `load`: where tokenizer and model meet."""

import inspect
import logging
import os
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import (
    BitsAndBytesConfig,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from numvalue.adapters.record import RECORD_FILE, Record, load_backbone, note_weights
from numvalue.baselines.table import refuse_rival
from numvalue.errors import NumValueError
from numvalue.lora import import_peft, with_adapter
from numvalue.losses.composite import Composite, CrossEntropy, Losses
from numvalue.modeling import start
from numvalue.modeling.adapters import origin
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.encoders import encoder_class
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.values import spelling_table
from numvalue.numerals import NUM_TOKEN
from numvalue.pretrained import (
    find_file,
    hub_options,
    load_model,
    load_tokenizer,
    loading,
    refuse_adapted,
    refuse_adapter,
)
from numvalue.tokenization import digits
from numvalue.tokenization.tokenizer import add_number_rule

logger = logging.getLogger(__name__)

# These decide which weights a model has.
_FIXED_OPTIONS = (
    "encoder",
    "encoder_size",
    "encoder_options",
    "encoder_scale",
    "place_values",
    "emitted_places",
    "gentle_start",
    "split_digits",
    "max_integer_digits",
    "max_fraction_digits",
)
# peft and Trainer look for these on the outermost model.
_PLACEMENT = (
    "hf_device_map",
    "hf_quantizer",
    "is_loaded_in_4bit",
    "is_loaded_in_8bit",
    "is_quantized",
    "quantization_method",
)


def attach(
    backbone: PreTrainedModel | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    encoder: str = "gru",
    encoder_size: int = 128,
    encoder_options: dict[str, Any] | None = None,
    encoder_scale: float = 1.0,
    place_values: bool = False,
    emitted_places: bool = False,
    gentle_start: bool | None = None,
    emb_weight: float = 1.0,
    proj_weight: float = 1.0,
    rec_weight: float = 1.0,
    losses: Losses | None = None,
    cross_entropy: CrossEntropy | None = None,
    split_digits: bool = False,
    second_pass: Literal["auto", "full"] = "auto",
    max_digits: int = 1024,
    max_integer_digits: int | None = None,
    max_fraction_digits: int | None = None,
    overflow: Literal["error", "fallback"] = "error",
    **load_options: Any,
) -> tuple[NumValueForCausalLM, PreTrainedTokenizerFast]:
    """Make a causal LM aware of its numbers' values. `docs/reference.md` explains the options.

    `backbone` is a model, or a folder or hub id that is loaded with `load_options` (`dtype`, `revision`, ...).
    A model is wrapped, not copied, and its vocabulary grows by `<num>`. `tokenizer` is left as it was.
    """
    options: dict[str, Any] = {
        "encoder": encoder,
        "encoder_size": encoder_size,
        "encoder_options": encoder_options,
        "encoder_scale": encoder_scale,
        "place_values": place_values,
        "emitted_places": emitted_places,
        "emb_weight": emb_weight,
        "proj_weight": proj_weight,
        "rec_weight": rec_weight,
        "losses": losses,
        "cross_entropy": cross_entropy,
        "second_pass": second_pass,
        "max_digits": max_digits,
        "max_integer_digits": max_integer_digits,
        "max_fraction_digits": max_fraction_digits,
        "overflow": overflow,
    }
    # Bad options are refused before anything is loaded or changed.
    encoder_class(NumValueConfig(**options))
    if not isinstance(gentle_start, bool | None):
        raise NumValueError(f"gentle_start is {gentle_start!r}. Give True or False.")
    objective = Composite(losses, cross_entropy)
    if isinstance(backbone, str | os.PathLike):
        refuse_adapter(backbone, **load_options)
        source, backbone = backbone, load_model(backbone, **load_options)
        tokenizer = load_tokenizer(source, **load_options) if tokenizer is None else tokenizer
    elif load_options:
        raise NumValueError(
            f"attach has no option {', '.join(load_options)}. Loading options need a backbone given by name."
        )
    elif tokenizer is None:
        raise NumValueError("attach needs the backbone's tokenizer: attach(backbone, tokenizer).")
    refuse_adapted(backbone)
    _check_quantisation(backbone)
    _check_offloading(backbone)
    _check_backbone(backbone, tokenizer)

    tokenizer, spellings = add_number_rule(digits.split_digits(tokenizer) if split_digits else tokenizer)
    if objective.choices:
        objective.use(tokenizer)
    num_token_id = tokenizer.convert_tokens_to_ids(NUM_TOKEN)
    measured = start.make_room(backbone, num_token_id, _openers(tokenizer, num_token_id))
    table = spelling_table(spellings)
    config = NumValueConfig(
        text_config=backbone.config,
        num_token_id=num_token_id,
        spelling_shape=table.shape,
        **measured,
        **options,
    )
    model = _wrap(backbone, config, table, tokenizer)
    if backbone.name_or_path if gentle_start is None else gentle_start:
        start.start_gently(model, tokenizer.encode("about about", add_special_tokens=False)[-1])
    ends = model.generation_config.eos_token_id
    if tokenizer.eos_token_id not in (None, *(ends if isinstance(ends, list) else [ends])):
        logger.warning(
            "generate() stops at token %s, but the tokenizer's eos_token is %d. To stop there, set "
            "model.generation_config.eos_token_id = tokenizer.eos_token_id.",
            ends,
            tokenizer.eos_token_id,
        )
    model.train(backbone.training)
    return model, tokenizer


def load(
    source: str | os.PathLike[str], *, backbone: PreTrainedModel | str | os.PathLike[str] | None = None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer of a checkpoint, a run folder, a LoRA adapter or a hub id. Plain models load too.

    `options` (`dtype`, `device_map`, `revision`, `token`, ...) go to `from_pretrained`. An adapter gives a
    `peft.PeftModel` over the backbone that it names, or over `backbone`. `revision` is always that of `source`.
    """
    if fixed := [name for name in _FIXED_OPTIONS if name in options]:
        raise NumValueError(f"load cannot change {', '.join(fixed)}: the saved weights depend on it. Set it in attach.")
    Composite(options.get("losses"), options.get("cross_entropy"))  # a mistyped name would pass for a stored one
    if adapter := find_file(source, ADAPTER_CONFIG_NAME, **options):
        model, tokenizer = _load_adapter(source, adapter, backbone, options)
    elif backbone is not None:
        raise NumValueError(f"backbone= is for adapters, and {source} has no {ADAPTER_CONFIG_NAME}. Leave it out.")
    else:
        model, tokenizer = load_model(source, **options), load_tokenizer(source, **options)
        origin(model).tokenizer = tokenizer
        note_weights(model)
    if isinstance(model.config, NumValueConfig) and model.config.num_token_id not in tokenizer.encode("1"):
        raise NumValueError(
            f"The tokenizer in {source} does not write {NUM_TOKEN}, so the model would see no values. "
            "Save the tokenizer that attach returned, without adding that token again."
        )
    return model, tokenizer


def _load_adapter(source: Any, config_file: Path, given: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    peft, hub = import_peft(), hub_options(options)
    if not find_file(source, ADAPTER_SAFE_WEIGHTS_NAME, **hub):
        raise NumValueError(f"{source} has no {ADAPTER_SAFE_WEIGHTS_NAME}. Save the adapter again, as safetensors.")
    if path := find_file(source, RECORD_FILE, **hub):
        record = Record.read(path)
    else:  # not from lora_config
        with loading("model", source):
            plain = peft.PeftConfig.from_pretrained(str(config_file.parent))
        record = Record(backbone=plain.base_model_name_or_path, revision=plain.revision)

    ours = {name: options[name] for name in inspect.signature(NumValueConfig).parameters if name in options}
    others = {name: value for name, value in options.items() if name not in (*ours, "revision", "subfolder")}
    model = load_backbone(source, record, given, others, {} if record.attached else ours)
    if (
        not path
        and "num_projection" in (getattr(plain, "modules_to_save", None) or ())
        and not hasattr(model, "num_projection")
    ):
        raise NumValueError(
            f"{source} lacks {RECORD_FILE}. Restore it, or attach as in training and pass that model as backbone=."
        )
    if find_file(source, "tokenizer_config.json", **hub):
        tokenizer = load_tokenizer(source, alone=True, **options)
    elif record.attached:
        raise NumValueError(f"{source} has lost its tokenizer. Save there the one that attach returned.")
    else:
        tokenizer = load_tokenizer(model.name_or_path, **others, revision=origin(model).revision)
    if record.attached:
        grown = attach(model, tokenizer)[0]  # for the new row and the spellings. The adapter keeps its own config.
        stored = {**record.attached, **ours, "spelling_shape": grown.spellings.shape}
        config = NumValueConfig(**stored, text_config=model.config)
        if record.num_bias is not None:
            model.get_output_embeddings().bias.data[config.num_token_id] = record.num_bias
        model = _wrap(model, config, grown.spellings, tokenizer)
    if record.generation_config is not None:
        model.generation_config = GenerationConfig.from_dict(record.generation_config)
    origin(model).tokenizer = tokenizer
    return with_adapter(model, config_file.parent, record if path else None), tokenizer


def _wrap(
    backbone: PreTrainedModel, config: NumValueConfig, table: torch.Tensor, tokenizer: Any
) -> NumValueForCausalLM:
    model = NumValueForCausalLM(config, backbone)
    model.spellings.copy_(table)
    note_weights(backbone)
    model.generation_config = backbone.generation_config
    origin(model).tokenizer = tokenizer
    for name in vars(backbone).keys() & _PLACEMENT:
        setattr(model, name, getattr(backbone, name))
    return model


def _check_quantisation(backbone: Any) -> None:
    quantizer = getattr(backbone, "hf_quantizer", None)
    if quantizer is None:
        return
    if not isinstance(quantizer.quantization_config, BitsAndBytesConfig):
        raise NumValueError(
            f"The backbone is quantised by {type(quantizer).__name__}, but numvalue trains only over bitsandbytes. "
            "Load it unquantised, or with a BitsAndBytesConfig."
        )
    if type(backbone.get_output_embeddings()) is not torch.nn.Linear:
        raise NumValueError(
            f"The backbone's output layer is quantised, so it cannot get a row for {NUM_TOKEN}. "
            "Name that layer in llm_int8_skip_modules, such as ['lm_head']."
        )


def _check_offloading(backbone: Any) -> None:
    if getattr(backbone, "hf_device_map", None) is None:
        return
    layers = (backbone.get_input_embeddings(), backbone.get_output_embeddings())
    if any(layer is not None and layer.weight.is_meta for layer in layers):
        raise NumValueError(
            f"This device_map offloads the embeddings or the output layer, so they cannot get a row for {NUM_TOKEN}. "
            "Keep both on the device."
        )


def _check_backbone(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    if isinstance(backbone, NumValueForCausalLM):
        raise NumValueError("This model has numvalue attached already. Use it as it is, or open it with load.")
    if (
        not isinstance(backbone, PreTrainedModel)
        or not backbone.can_generate()
        or backbone.config.is_encoder_decoder
        or backbone.get_output_embeddings() is None
    ):
        raise NumValueError(f"{type(backbone).__name__} is not a causal LM. Load it with AutoModelForCausalLM.")
    refuse_rival(backbone.config, "be a backbone")
    rows = len(backbone.get_input_embeddings().weight)
    needed = sum(token != NUM_TOKEN for token in tokenizer.get_vocab())
    if needed > rows:
        raise NumValueError(
            f"The tokenizer has {needed} tokens, but the backbone embeds {rows}. "
            "Pass the backbone's own tokenizer, or call resize_token_embeddings first."
        )


def _openers(tokenizer: PreTrainedTokenizerBase, num_token_id: int) -> list[int]:
    """The first tokens of common numbers: three times after a space for each time after none."""
    numbers = [*range(1, 13), 15, 20, 25, 30, 50, 100, 200, 1990, 2000]
    rows = tokenizer([f"{before}{number}" for before in ("a ", "a ", "a ", "(") for number in numbers])["input_ids"]
    return [ids[ids.index(num_token_id) + 1] for ids in rows]
