"""`attach`: where a tokenizer and a backbone become a numvalue model."""

import logging
import os
from collections.abc import Mapping
from typing import Any, Literal

import torch
from transformers import BitsAndBytesConfig, PreTrainedModel, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from numvalue.baselines.table import refuse_rival
from numvalue.errors import NumValueError
from numvalue.losses.composite import Composite, CrossEntropy, Losses
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.modeling.options import Heads, refuse_mistyped, saved_options
from numvalue.modeling.parts.encoders import encoder_class
from numvalue.modeling.parts.heads import head_settings
from numvalue.modeling.place_attention.support import place_attention_obstacle
from numvalue.modeling.prepare_backbone import add_num_token, start_gently
from numvalue.modeling.wrapper import Wrapper
from numvalue.numerals import NUM_TOKEN
from numvalue.pretrained import load_model, load_tokenizer, note_weights, origin, refuse_adapted, refuse_adapter
from numvalue.tokenization import digits
from numvalue.tokenization.tokenizer import add_number_rule, without_number_rule

logger = logging.getLogger(__name__)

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
    num_token: bool = True,
    projection: bool = True,
    given_digits: bool = True,
    place_attention: bool | Mapping[str, Any] = False,
    place_values: bool = False,
    emitted_places: bool = False,
    heads: Heads | None = None,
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
    value_dropout: float = 0.0,
    **load_options: Any,
) -> tuple[NumValueForCausalLM, PreTrainedTokenizerFast]:
    """Make a causal LM aware of its numbers' values. `docs/reference.md` explains the options.

    `backbone` is a model, or a folder or hub id that is loaded with `load_options` (`dtype`, `revision`, ...).
    A model is wrapped, not copied, and its vocabulary grows by `<num>`. `tokenizer` is left as it was.
    """
    options = saved_options(locals())
    refuse_mistyped("attach", load_options)
    check_options(options)  # before anything is loaded or changed
    objective = Composite(losses, cross_entropy)
    backbone, tokenizer = opened("attach", backbone, tokenizer, load_options)
    _check_backbone(backbone, tokenizer, num_token)
    if place_attention is not False and (obstacle := place_attention_obstacle(backbone)):
        raise NumValueError(
            f"{type(backbone).__name__} cannot take place_attention: {obstacle}. "
            "Leave that option out, or use another backbone, such as Llama, Qwen or GPT-2."
        )

    tokenizer = digits.split_digits(tokenizer) if split_digits else tokenizer
    tokenizer, spellings = (add_number_rule if num_token else without_number_rule)(tokenizer)
    if objective.choices:
        objective.use(tokenizer)
    if num_token:
        num = tokenizer.convert_tokens_to_ids(NUM_TOKEN)
        sizes = add_num_token(backbone, num, _openers(tokenizer, num))
    else:
        num, sizes = -1, add_num_token(backbone, len(tokenizer), openers=[])
    table = spelling_table(spellings)
    sizes.update(num_token_id=num, spelling_shape=table.shape)
    config = NumValueConfig(text_config=backbone.config, **sizes, **options)
    model = wrap(backbone, config, table, tokenizer)
    if backbone.name_or_path if gentle_start is None else gentle_start:
        start_gently(model, tokenizer.encode("about about", add_special_tokens=False)[-1])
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


def opened(caller: str, backbone: Any, tokenizer: Any, load_options: dict[str, Any]) -> tuple[Any, Any]:
    """A causal LM that nothing is attached to, and its tokenizer, from the arguments of the function `caller`."""
    if isinstance(backbone, str | os.PathLike):
        refuse_adapter(backbone, **load_options)
        source, backbone = backbone, load_model(backbone, **load_options)
        tokenizer = load_tokenizer(source, **load_options) if tokenizer is None else tokenizer
    elif load_options:
        raise NumValueError(
            f"{caller} has no option {', '.join(load_options)}. Loading options need a backbone given by name."
        )
    elif tokenizer is None:
        raise NumValueError(f"{caller} needs the backbone's tokenizer: {caller}(backbone, tokenizer).")
    refuse_adapted(backbone)
    decodes = isinstance(backbone, PreTrainedModel) and backbone.can_generate()
    if not decodes or backbone.config.is_encoder_decoder or backbone.get_output_embeddings() is None:
        raise NumValueError(f"{type(backbone).__name__} is not a causal LM. Load it with AutoModelForCausalLM.")
    refuse_rival(backbone.config, "be a backbone")
    if isinstance(backbone, Wrapper):
        raise NumValueError("This model has numvalue attached already. Use it as it is, or open it with load.")
    return backbone, tokenizer


def check_options(options: dict[str, Any]) -> None:
    """Refuse what no backbone could take: a bad value, or an encoder or a head that is not registered."""
    config = NumValueConfig(**options)
    encoder_class(config)
    head_settings(config)


def wrap(backbone: PreTrainedModel, config: NumValueConfig, table: torch.Tensor, tokenizer: Any) -> NumValueForCausalLM:
    model = NumValueForCausalLM(config, backbone)
    model.spellings.copy_(table)
    note_weights(backbone)
    model.generation_config = backbone.generation_config
    origin(model).tokenizer = tokenizer
    for name in vars(backbone).keys() & _PLACEMENT:
        setattr(model, name, getattr(backbone, name))
    return model


def _check_placement(backbone: Any) -> None:
    """Refuse a quantiser or a `device_map` that keeps `<num>` out."""
    quantizer = getattr(backbone, "hf_quantizer", None)
    ends = (backbone.get_input_embeddings(), backbone.get_output_embeddings())
    if quantizer is not None and not isinstance(quantizer.quantization_config, BitsAndBytesConfig):
        raise NumValueError(
            f"The backbone is quantised by {type(quantizer).__name__}, but numvalue trains only over bitsandbytes. "
            "Load it unquantised, or with a BitsAndBytesConfig."
        )
    if quantizer is not None and type(ends[1]) is not torch.nn.Linear:
        raise NumValueError(
            f"The backbone's output layer is quantised, so it cannot get a row for {NUM_TOKEN}. "
            "Name that layer in llm_int8_skip_modules, such as ['lm_head']."
        )
    if getattr(backbone, "hf_device_map", None) is not None and any(layer.weight.is_meta for layer in ends):
        raise NumValueError(
            f"This device_map offloads the embeddings or the output layer, so they cannot get a row for {NUM_TOKEN}. "
            "Keep both on the device."
        )


def _check_backbone(backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, adds_num: bool) -> None:
    _check_placement(backbone)
    rows = len(backbone.get_input_embeddings().weight)
    needed = sum(token != NUM_TOKEN or not adds_num for token in tokenizer.get_vocab())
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
