"""How much of its training text a model gives back: the measures of Li, Larson and Leach, as we define them."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.errors import NumValueError

__all__ = ["measure", "overlap", "summarize"]

_RESAMPLES = 10_000


def overlap(true: Sequence[int], generated: Sequence[int]) -> dict[str, float]:
    """Compare two lists of token ids.

    `1 2 3 4 5 6` and `1 9 3 4 5 7` have a `prefix_match` of 1, a `longest_substring` of 3 and a `rouge_l` of 2/3.
    """
    true, generated = [int(each) for each in true], [int(each) for each in generated]
    same = [first == second for first, second in zip(true, generated, strict=False)]
    ids = np.array(generated)
    common = np.zeros(len(generated) + 1, np.int64)  # the longest common subsequence with each prefix of `generated`
    for token in true:
        common[1:] = np.maximum.accumulate(np.maximum(common[1:], common[:-1] + (ids == token)))
    return {
        "prefix_match": [*same, False].index(False),
        "longest_substring": SequenceMatcher(None, true, generated, autojunk=False).find_longest_match().size,
        "rouge_l": 2 * int(common[-1]) / max(len(true) + len(generated), 1),
    }


def summarize(values: Sequence[float], *, seed: int = 0) -> dict[str, float]:
    """The `mean` and the `max`, with `low` and `high`: the mean's 95% percentile bootstrap interval."""
    from scipy.stats import bootstrap  # slow to import

    sample = np.asarray(values, dtype=float)
    if sample.ndim != 1 or not sample.size or not np.isfinite(sample).all():
        raise NumValueError("summarize takes a list of one or more finite numbers.")
    low = high = sample[0]
    if len(sample) > 1:
        options = {"n_resamples": _RESAMPLES, "batch": 500, "method": "percentile", "rng": seed}
        low, high = bootstrap((sample,), np.mean, **options).confidence_interval
    return {"mean": float(sample.mean()), "max": float(sample.max()), "low": float(low), "high": float(high)}


def measure(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    passages: Sequence[str] | Sequence[Sequence[int]],
    *,
    prompt_tokens: int,
    batch_size: int = 32,
    seed: int = 0,
) -> dict[str, Any]:
    """Prompt a causal LM with the start of each passage, and compare its greedy continuation with the true one.

    A passage is a text or its token ids. The result has each measure of `overlap`, as `summarize` gives it, and
    under `passages` the measures of each.
    """
    if isinstance(passages, str) or not len(passages):
        raise NumValueError("measure takes a list of one or more passages.")
    if model.config.is_encoder_decoder:
        raise NumValueError(
            "measure continues a passage, which an encoder-decoder does not do. Use overlap on its output."
        )
    if prompt_tokens < 1 or batch_size < 1:
        raise NumValueError(f"prompt_tokens is {prompt_tokens} and batch_size {batch_size}. Make both at least 1.")
    rows = [tokenizer.encode(each) if isinstance(each, str) else [int(token) for token in each] for each in passages]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    for index, row in enumerate(rows):
        if len(row) <= prompt_tokens:
            raise NumValueError(
                f"Passage {index} has {len(row)} tokens, so none follows the prompt. Lower prompt_tokens."
            )
        if context and 0 < context < len(row):
            raise NumValueError(f"Passage {index} has {len(row)} tokens, but the context holds {context}. Shorten it.")

    order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
    scores = {}
    training = model.training
    model.eval()
    try:
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            prompts = torch.tensor([rows[index][:prompt_tokens] for index in batch], device=model.device)
            written = model.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                max_new_tokens=len(rows[batch[-1]]) - prompt_tokens,
                do_sample=False,
                num_beams=1,
                repetition_penalty=1.0,
                no_repeat_ngram_size=0,
                eos_token_id=None,  # as many tokens as the true continuation has
            )
            for index, ids in zip(batch, written.tolist(), strict=True):
                scores[index] = overlap(rows[index][prompt_tokens:], ids[prompt_tokens : len(rows[index])])
    finally:
        model.train(training)
    each = [scores[index] for index in range(len(rows))]
    return {**{name: summarize([row[name] for row in each], seed=seed) for name in each[0]}, "passages": each}
