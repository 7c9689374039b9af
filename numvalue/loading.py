"""`load`: a model and its tokenizer, from whatever numvalue has stored."""

import os
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME

from numvalue.errors import NumValueError
from numvalue.lora.restore import load_adapter
from numvalue.losses.composite import Composite
from numvalue.modeling.configuration import has_num_token
from numvalue.modeling.options import refuse_fixed, refuse_mistyped
from numvalue.numerals import NUM_TOKEN
from numvalue.pretrained import find_file, load_model, load_tokenizer, note_weights, origin


def load(
    source: str | os.PathLike[str], *, backbone: PreTrainedModel | str | os.PathLike[str] | None = None, **options: Any
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model and the tokenizer of a checkpoint, a run folder, a LoRA adapter or a hub id. Plain models load too.

    `options` (`dtype`, `device_map`, `revision`, `token`, ...) go to `from_pretrained`. An adapter gives a
    `peft.PeftModel` over the backbone that it names, or over `backbone`. `revision` is always that of `source`.
    """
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
