"""`attach` and `load`: where tokenizer and model meet."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from safetensors import SafetensorError
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from numvalue.errors import NumValueError
from numvalue.losses.composite import Composite, CrossEntropy, Losses
from numvalue.modeling import start
from numvalue.modeling.configuration import NumValueConfig
from numvalue.modeling.encoders import encoder_class
from numvalue.modeling.model import NumValueForCausalLM
from numvalue.modeling.values import spelling_table
from numvalue.numerals import NUM_TOKEN
from numvalue.tokenization import digits
from numvalue.tokenization.tokenizer import add_number_rule

logger = logging.getLogger(__name__)

# These decide which weights a model has.
_FIXED_OPTIONS = (
    "encoder",
    "encoder_size",
    "encoder_options",
    "place_values",
    "gentle_start",
    "split_digits",
    "max_integer_digits",
    "max_fraction_digits",
)
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)


def attach(
    backbone: PreTrainedModel | str | os.PathLike[str],
    tokenizer: PreTrainedTokenizerBase | None = None,
    *,
    encoder: str = "gru",
    encoder_size: int = 128,
    encoder_options: dict[str, Any] | None = None,
    place_values: bool = False,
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
        "place_values": place_values,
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
    objective = Composite(losses, cross_entropy)
    if isinstance(backbone, str | os.PathLike):
        source, backbone = backbone, load_model(backbone, **load_options)
        tokenizer = load_tokenizer(source, **load_options) if tokenizer is None else tokenizer
    elif load_options:
        raise NumValueError(
            f"attach has no option {', '.join(load_options)}. Loading options need a backbone given by name."
        )
    elif tokenizer is None:
        raise NumValueError("attach needs the backbone's tokenizer: attach(backbone, tokenizer).")
    _check_backbone(backbone, tokenizer)

    tokenizer, spellings = add_number_rule(digits.split_digits(tokenizer) if split_digits else tokenizer)
    if objective.choices:
        objective.use(tokenizer)
    num_token_id = tokenizer.convert_tokens_to_ids(NUM_TOKEN)
    measured = start.measure(backbone, num_token_id)
    start.add_row(backbone, num_token_id, _openers(tokenizer, num_token_id))
    table = spelling_table(spellings)
    config = NumValueConfig(
        text_config=backbone.config,
        num_token_id=num_token_id,
        spelling_shape=table.shape,
        **measured,
        **options,
    )
    model = NumValueForCausalLM(config, backbone)
    model.spellings.copy_(table)
    if backbone.name_or_path if gentle_start is None else gentle_start:
        start.start_gently(model, tokenizer.encode("about about", add_special_tokens=False)[-1])
    model.generation_config = backbone.generation_config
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


def load(source: str | os.PathLike[str], **options: Any) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer of a checkpoint, a run folder or a hub id. A plain causal LM loads too.

    `options` (`dtype`, `device_map`, `revision`, `token`, ...) go to `from_pretrained`.
    """
    if fixed := [name for name in _FIXED_OPTIONS if name in options]:
        raise NumValueError(f"load cannot change {', '.join(fixed)}: the saved weights depend on it. Set it in attach.")
    Composite(options.get("losses"), options.get("cross_entropy"))  # a mistyped name would pass for a stored one
    model, tokenizer = load_model(source, **options), load_tokenizer(source, **options)
    if isinstance(model, NumValueForCausalLM) and model.config.num_token_id not in tokenizer.encode("1"):
        raise NumValueError(
            f"The tokenizer in {source} does not write {NUM_TOKEN}, so the model would see no values. "
            "Save the tokenizer that attach returned, without adding that token again."
        )
    return model, tokenizer


def load_model(source: str | os.PathLike[str], **options: Any) -> PreTrainedModel:
    with loading("model", source):
        return AutoModelForCausalLM.from_pretrained(source, **{"trust_remote_code": False, **options})


def load_tokenizer(source: str | os.PathLike[str], **options: Any) -> PreTrainedTokenizerBase:
    shared = {name: options[name] for name in _HUB_OPTIONS if name in options}
    with loading("tokenizer", source):
        return AutoTokenizer.from_pretrained(source, **{"trust_remote_code": False, **shared})


@contextmanager
def loading(what: str, source: str | os.PathLike[str]) -> Iterator[None]:
    """Turn the failures of `from_pretrained` into one message."""
    try:
        yield
    except NumValueError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        folder = Path(source)
        if not folder.is_dir():
            problem = "there is no such folder, and no such model could be fetched from the hub. Check the name"
        elif what == "model" and (folder / "recipe.yaml").exists() and not (folder / "config.json").exists():
            problem = f"its training has not finished. Go on with: numvalue train --out {source} --resume"
        else:
            cause = " ".join(str(error).split())
            problem = f"it is missing or damaged, so save it again with save_pretrained. transformers says: {cause}"
        raise NumValueError(f"Cannot load a {what} from {source}: {problem.rstrip('.')}.") from error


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
