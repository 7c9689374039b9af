"""A backbone and a tokenizer, made ready for a rival."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.baselines.base import Rival
from numvalue.baselines.model import RivalConfig, RivalForCausalLM
from numvalue.baselines.one_token import NUM
from numvalue.baselines.table import CONFIG_KEY, stored
from numvalue.modeling.numbers.digits import spelling_table
from numvalue.modeling.prepare_backbone import measure
from numvalue.tokenization.copies import copy_backend, refuse, with_backend
from numvalue.tokenization.digits import split_digits
from numvalue.tokenization.spelling import reader_spellings
from numvalue.tokenization.vocabulary import build_tokenizer, tokenizer_of

_PROBE = "It is 12 + 345, or (-0.25)."


def new_tokenizer(rival: Rival, texts: Sequence[str], vocab_size: int) -> PreTrainedTokenizerBase:
    """As `build_tokenizer`, with one token for each phrase of the rewritten texts."""
    if not rival.markers:
        return build_tokenizer(texts, vocab_size=vocab_size)
    markers = re.compile(f"(?:{'|'.join(map(re.escape, rival.markers))})+")
    return tokenizer_of([markers.split(rival.prompt(text)) for text in texts], vocab_size)


def with_markers(rival: Rival, base: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    base = split_digits(base) if rival.single_digits else base
    for marker in base.get_vocab().keys() & rival.markers:
        refuse(base, f"it has a {marker} token already", "Start from a tokenizer without one.")
    backend = copy_backend(base)
    backend.add_tokens([AddedToken(marker, normalized=False) for marker in rival.markers])
    tokenizer = with_backend(base, backend)
    text = rival.answer(_PROBE)
    if (decoded := tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True)).strip() != text:
        refuse(base, f"{text!r} decodes as {decoded!r}", "Load it with legacy=False or add_prefix_space=False.")
    return tokenizer


@torch.no_grad()
def with_rival(name: str, rival: Rival, backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Any:
    """A rival that only rewrites text leaves the backbone a plain model, whose config names the rewrite."""
    if len(tokenizer) > len(backbone.get_input_embeddings().weight):
        backbone.resize_token_embeddings(len(tokenizer))
    if rival.part is None:
        setattr(backbone.config, CONFIG_KEY, stored(name, rival))
        return backbone
    table = spelling_table(reader_spellings(tokenizer.backend_tokenizer))
    num = tokenizer.convert_tokens_to_ids(NUM) if NUM in rival.markers else -1
    facts = {**measure(backbone.eval(), len(tokenizer)), CONFIG_KEY: stored(name, rival)}
    config = RivalConfig(text_config=backbone.config, num_token_id=num, spelling_shape=table.shape, **facts)
    model = RivalForCausalLM(config, backbone)
    if hasattr(model.part, "spellings"):
        model.part.spellings.copy_(table)
    model.generation_config = backbone.generation_config
    return model
