"""Bits per byte of raw text, for its numbers and for the rest."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue import processes
from numvalue.console import progress_bar
from numvalue.errors import NumValueError
from numvalue.folders import read_json
from numvalue.inference.documents import tokenized
from numvalue.inference.rows import check_tokenizer, context_length
from numvalue.inference.scoring import checked_window, likelihoods, text_metrics, windows

FORMAT_VERSION = 2
TEXT_FILE = "test-text.jsonl"  #: in a run's folder, the text that it was scored on
PLACE_FILE, PLACE_VERSION = "text_place.json", 1  #: in a checkpoint of such a run: how far it has read
USUAL_WINDOW = 1024
_BATCH_TOKENS = 4096  # each has a row of logits


def usual_window(model: PreTrainedModel) -> int:
    return min(context_length(model.config) or USUAL_WINDOW, USUAL_WINDOW)


def trained_window(folder: Path) -> int | None:
    """The size of the blocks, if this is a run on raw text or one of its checkpoints."""
    problem = "is damaged. Restore it, or give --window."
    if (folder / PLACE_FILE).is_file():
        return read_json(folder / PLACE_FILE, PLACE_VERSION, problem).get("block_size")
    if (folder / TEXT_FILE).is_file() and (folder / "results.json").is_file():
        return read_json(folder / "results.json", FORMAT_VERSION, problem).get("window")
    return None


def score_text(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    groups: Iterable[Sequence[str]],
    *,
    window: int,
    batch_size: int,
    progress: bool,
) -> dict[str, Any]:
    """Each document is scored on its own, as by `perplexity`. One of `groups` is in memory at a time.

    Every process of a launch makes this call, scores a share of the windows, and gets the whole result.
    """
    check_tokenizer(tokenizer, model.config)
    window, overlap = checked_window(model, window, None)
    size = max(1, min(batch_size, _BATCH_TOKENS // window))
    counts: Counter[str] = Counter()
    nats = np.zeros(2)  # of the other tokens, and of the numbers'
    with processes.together(), progress_bar(show=progress and processes.is_main()) as bar:
        for texts in groups:
            documents = list(tokenized(texts, tokenizer, model.config))
            counts.update(documents=len(texts), bytes=sum(len(text.encode()) for text in texts))
            counts.update(tokens=sum(len(each.ids) - 1 for each in documents))
            counts.update(number_bytes=sum(each.number_bytes for each in documents))
            rows = [row for each in documents for row in windows(model, each.ids, window, overlap)]
            in_number = np.concatenate([each.numbers[1:] >= 0 for each in documents])
            kinds = np.split(in_number, np.cumsum([len(row.completion) for row in rows])[:-1])
            own = sorted(range(len(rows)), key=lambda at: -len(rows[at].prompt) - len(rows[at].completion))
            own = own[processes.rank() :: processes.count()]
            task = bar.add_task("Scoring", total=len(own))
            for batch in (own[at : at + size] for at in range(0, len(own), size)):
                found = likelihoods(model, [rows[at] for at in batch], size, given=False)
                losses = np.concatenate([each.losses for each in found])
                nats += np.bincount(np.concatenate([kinds[at] for at in batch]), losses, 2)
                bar.advance(task, len(batch))
            bar.remove_task(task)
    if not counts["tokens"]:
        raise NumValueError("There is no text to score. Name a file that has some.")
    other, numbers = np.sum(processes.gather(nats), 0).tolist()

    def per_byte(total: float, size: int) -> float | None:
        return total / size / math.log(2) if size else None

    return {
        "format_version": FORMAT_VERSION,
        **text_metrics(-other - numbers, counts["tokens"], counts["bytes"]),
        "number_bits_per_byte": per_byte(numbers, counts["number_bytes"]),
        "other_bits_per_byte": per_byte(other, counts["bytes"] - counts["number_bytes"]),
        "number_bytes": counts["number_bytes"],
        "documents": counts["documents"],
        "window": window,
    }


def text_headline(results: dict[str, Any]) -> str:
    parts = {"numbers": results["number_bits_per_byte"], "the rest": results["other_bits_per_byte"]}
    split = ", ".join(f"{name} {bits:.4f}" for name, bits in parts.items() if bits is not None)
    return (
        f"bits_per_byte {results['bits_per_byte']:.4f} ({split}), perplexity {results['perplexity']:.2f} "
        f"over {results['bytes']:,} bytes, in windows of {results['window']} tokens"
    )
