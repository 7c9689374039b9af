"""A recipe's model and tokenizer."""

import copy
import logging
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from numvalue.attach import attach
from numvalue.baselines.build import new_tokenizer, with_markers, with_rival
from numvalue.baselines.table import refuse_rival
from numvalue.calculator.attach import attach_calculator
from numvalue.calculator.configuration import CalculatorConfig
from numvalue.errors import NumValueError, explaining, suggest
from numvalue.loading import load
from numvalue.lora.config import import_peft, linear_layers, lora_config
from numvalue.modeling.backbone.run import probing
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.options import OPTIONS
from numvalue.modeling.place_attention.support import place_attention_obstacle
from numvalue.pretrained import load_config, load_model, load_tokenizer, refuse_adapter
from numvalue.tokenization.digits import split_digits
from numvalue.tokenization.spelling import SINGLE_DIGIT, token_bytes
from numvalue.tokenization.vocabulary import build_tokenizer
from numvalue.training.recipe import Backbone, Recipe

logger = logging.getLogger(__name__)

Pair = tuple[PreTrainedModel, PreTrainedTokenizerBase]

_BAD_TARGETS = "lora.target_modules must name linear layers of the backbone. peft says:"
_PLAIN_TEMPLATE = (  # for a calculator whose backbone has none
    "{% for turn in messages %}{{ turn.role | capitalize }}:\n{{ turn.content }}"
    "{{ eos_token if turn.role == 'assistant' else '\n' }}{% endfor %}{{ 'Assistant:\n' if add_generation_prompt }}"
)


def build_model(recipe: Recipe, texts: Callable[[], list[str]], tokenizer: Any = None) -> Pair:
    """The untrained model. `texts`, prompts and completions in turn, are asked for only if something is fitted."""
    if recipe.lora is None:
        return _whole_model(recipe, texts, tokenizer)
    peft = import_peft()
    model, tokenizer = _whole_model(recipe, texts, tokenizer)
    config = lora_config(model, **recipe.lora.model_dump(exclude_none=True))
    with explaining(_BAD_TARGETS, "", ValueError, TypeError, re.error):
        return peft.get_peft_model(model, config), tokenizer


def build_calculator(recipe: Recipe) -> Pair:
    """The adapter's default targets are in the upper two thirds of the layers, which saves a sixth of a step."""
    settings, options = (
        recipe.backbone,
        recipe.method.calculator.model_dump(include={"threshold", "max_digits", "width"}),
    )
    model, tokenizer = attach_calculator(
        str(settings.name), revision=settings.revision, **options, **model_options(settings)
    )
    tokenizer.chat_template, model.config.chat = tokenizer.chat_template or _PLAIN_TEMPLATE, recipe.asks_in_chat
    if tokenizer.eos_token_id is None:
        raise NumValueError("The tokenizer has no eos_token to end an answer with. Use another backbone.")
    if recipe.lora is not None:
        lowest = getattr(model.config.get_text_config(), "num_hidden_layers", 0) // 3
        layers = {name: re.search(r"\.([0-9]+)\.", name) for name in linear_layers(model.backbone)}
        upper = [name for name, index in layers.items() if not index or int(index[1]) >= lowest]
        with explaining(_BAD_TARGETS, "", ValueError, TypeError, re.error):
            model.add_lora(**{"target_modules": upper, **recipe.lora.model_dump(exclude_none=True)})
    return model, tokenizer


def reopen(recipe: Recipe, folder: Path) -> Pair:
    """A run's model, as it was being trained."""
    own = {"trains_lora": True} if recipe.method.name == "calculator" else {}
    return load(folder, **model_options(recipe.backbone), **own)


def _whole_model(recipe: Recipe, texts: Callable[[], list[str]], tokenizer: Any) -> Pair:
    settings = recipe.backbone
    hub: dict[str, Any] = {"revision": settings.revision}
    stored = None
    if settings.name is not None:
        refuse_adapter(settings.name, **hub)
        stored = load_config(settings.name, **hub)
        refuse_rival(stored, "be a backbone")
    if isinstance(stored, CalculatorConfig):
        raise NumValueError(
            f"{settings.name} has a calculator head, so it cannot be a backbone. Name the model under it."
        )
    if isinstance(stored, NumValueConfig):
        return _trained_further(recipe, stored)

    rival = recipe.method.rival
    rival = rival and rival.fitted(texts)
    if settings.tokenizer is not None:
        tokenizer = load_tokenizer(settings.tokenizer)
    elif settings.name is not None:
        tokenizer = load_tokenizer(settings.name, **hub)
    elif rival:
        tokenizer = new_tokenizer(rival, texts(), settings.max_vocab_size)
    elif tokenizer is None:
        tokenizer = build_tokenizer(texts(), vocab_size=settings.max_vocab_size)
    if tokenizer.eos_token_id is None:
        raise NumValueError("The tokenizer has no eos_token to end an answer with. Name another backbone.tokenizer.")
    if not recipe.method.attaches and recipe.method.split_digits:
        tokenizer = split_digits(tokenizer)
    tokenizer = with_markers(rival, tokenizer) if rival else tokenizer

    if settings.pretrained and settings.name is not None:
        _check_keys(settings, stored)
        backbone = load_model(settings.name, **hub, **model_options(settings), **settings.config)
    else:
        backbone = _fresh(settings, stored, tokenizer)
    options = _options_that_fit(recipe, backbone)
    if not recipe.method.attaches:
        return with_rival(recipe.method.name, rival, backbone, tokenizer) if rival else backbone, tokenizer
    if recipe.method.name == "places" and len(tokenizer) > len(backbone.get_input_embeddings().weight):
        backbone.resize_token_embeddings(len(tokenizer))
    model, tokenizer = attach(backbone, tokenizer, **{"gentle_start": settings.pretrained, **options})
    if any(hasattr(module, "fit") for part in model.parts().values() for module in part.modules()):
        shown = texts()
        model.fit_numbers(shown[::2], answers=shown[1::2])
    return model, tokenizer


def _options_that_fit(recipe: Recipe, backbone: PreTrainedModel | None) -> dict[str, Any]:
    """Those of `attach`, without a place attention that the method does not have, or that is optional and unfit."""
    method, options = recipe.method, recipe.method.attach_options
    if method.place_attention in (None, False):
        return options
    if method.name != "numvalue":
        reason = f"the method {method.name} has no <num> of ours"
    elif "place_attention" not in options and method.given_digits is False:
        reason = "the method with given_digits: false drops the digits that it needs"
    elif "place_attention" not in options:
        reason = "the method with num_token: false has no <num> of ours"
    elif not method.places_optional:
        return options
    elif backbone is None or recipe.backbone.pretrained:
        reason = "a pretrained backbone keeps its attention. To insist, set method.place_attention.optional=false"
    elif obstacle := place_attention_obstacle(backbone):
        reason = f"{type(backbone).__name__} cannot take it: {obstacle}"
    else:
        return options
    logger.warning("The recipe's place attention is left out: %s.", reason)
    if options.get("encoder") == "constant" and method.name == "numvalue" and method.num_token is not False:
        logger.warning(
            "With the recipe's constant encoder, <num> then tells nothing. For f(x), set method.encoder=gru."
        )
    return {name: value for name, value in options.items() if name != "place_attention"}


def model_options(settings: Backbone) -> dict[str, Any]:
    return {"dtype": getattr(torch, settings.dtype), "attn_implementation": settings.attn_implementation}


def _trained_further(recipe: Recipe, stored: NumValueConfig) -> Pair:
    """A backbone that is itself a numvalue checkpoint keeps its parts and its tokenizer."""
    settings = recipe.backbone
    options = recipe.method.attach_options if stored.place_attention else _options_that_fit(recipe, None)
    if "place_attention" in options:  # only what the recipe names must agree
        named = options["place_attention"]
        agrees = named is not False and (named is True or named.items() <= (stored.place_attention or {}).items())
        options["place_attention"] = stored.place_attention or True if agrees else named
    free = {name: value for name, value in options.items() if OPTIONS[name].free}
    fixed = [name for name in options if name not in free and OPTIONS[name].saved]
    changed = ", ".join(name for name in fixed if getattr(stored, name) != options[name])
    if changed or settings.fresh or settings.config or settings.tokenizer or not recipe.method.attaches:
        allowed = ", ".join(name for name, option in OPTIONS.items() if option.free)
        raise NumValueError(
            f"{settings.name} is a numvalue checkpoint, and can only be trained further as it is. In method, set "
            f"only {allowed} and split_digits (--set method=null clears the section). "
            "In backbone, leave out fresh, config and tokenizer."
            + (changed and f" The recipe differs from it in {changed}.")
        )
    model, tokenizer = load(str(settings.name), revision=settings.revision, **model_options(settings), **free)
    model.bound_objective()  # checks the losses against the tokens now, not in the first step
    return model, split_digits(tokenizer) if options.get("split_digits") else tokenizer


def _check_keys(settings: Backbone, config: PreTrainedConfig) -> None:
    """A config would take a mistyped key in silence."""
    for key in settings.config:
        if not hasattr(config, "rope_parameters" if key == "rope_theta" else key):  # each family files it its own way
            raise NumValueError(
                f"backbone.config: {type(config).__name__} has no key {key!r}. "
                f"{suggest(key, config.to_dict()) or 'Remove it.'}"
            )


def _fresh(settings: Backbone, stored: PreTrainedConfig | None, tokenizer: PreTrainedTokenizerBase) -> PreTrainedModel:
    model_type = str(settings.model_type) if stored is None else stored.model_type
    if model_type not in CONFIG_MAPPING or CONFIG_MAPPING[model_type] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        hint = suggest(model_type, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES) or "Try llama."
        raise NumValueError(f"backbone: transformers has no causal LM of type {model_type!r}. {hint}")
    cls = CONFIG_MAPPING[model_type]
    _check_keys(settings, cls() if stored is None else stored)
    if isinstance(size := settings.config.get("vocab_size"), int) and size < len(tokenizer):
        raise NumValueError(f"backbone.config.vocab_size is {size}, but the tokenizer has {len(tokenizer)}. Remove it.")
    values = {} if stored is None else stored.to_dict()
    values.update({name: getattr(tokenizer, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")})
    values.update(vocab_size=len(tokenizer))
    values.update({cls.attribute_map.get(key, key): copy.deepcopy(value) for key, value in settings.config.items()})
    if values.get("num_key_value_heads", 0) is None:  # not every family reads that as "as many"
        values["num_key_value_heads"] = values.get("num_attention_heads") or cls().num_attention_heads
    kinds = (StrictDataclassError, ValueError, TypeError, RuntimeError, ImportError)
    with explaining(f"backbone.config gives no working {model_type}. Mend it:", "", *kinds):
        backbone = AutoModelForCausalLM.from_config(cls(**values), **model_options(settings))
        with torch.no_grad(), probing(backbone):  # many sizes that do not fit each other show only here
            backbone(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    if settings.init != "default":
        embedding, head = backbone.get_input_embeddings().weight, backbone.get_output_embeddings().weight
        if embedding is head:
            raise NumValueError(
                f"backbone.init {settings.init!r} needs an output layer of its own. "
                "Set config.tie_word_embeddings to false."
            )
        torch.nn.init.normal_(embedding)
        torch.nn.init.zeros_(head)
        if settings.init == "ordered_digits":
            _order_digits(embedding, tokenizer)
    return backbone


@torch.no_grad()
def _order_digits(embedding: torch.Tensor, tokenizer: PreTrainedTokenizerBase) -> None:
    """Start the ten digits in order, on a helix with some noise. A leading space adds one shared vector."""
    digits = torch.arange(10.0)
    angles = digits * torch.pi / 5
    helix = torch.stack([angles.cos(), angles.sin(), digits / 4.5 - 1, torch.full((10,), 0.7)], 1)
    width = embedding.shape[1]
    vectors = 0.75 * helix @ torch.randn(4, width) + 0.4 * torch.randn(10, width)
    space = 0.5 * torch.randn(width)
    for index, spelled in token_bytes(tokenizer.backend_tokenizer).items():
        if SINGLE_DIGIT.fullmatch(spelled):
            embedding[index] = vectors[int(spelled)] + space * spelled.startswith(b" ")
