"""The scores of the hard cases, which a NUPA run reports beside those of its random items."""

import logging
from collections.abc import Mapping
from typing import Any

import pandas as pd
from rich import box
from rich.table import Table
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from numvalue.data import Example
from numvalue.data.nupa.hard import KINDS
from numvalue.eval.lengths import answer_by_length

logger = logging.getLogger(__name__)

Cases = Mapping[int, Mapping[str, list[Example]]]  #: by length and kind


def score_hard(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, cases: Cases, batch_size: int
) -> dict[str, Any]:
    """The results' field `hard`. Every process makes this call."""
    logger.info("Answering hard cases, of length %s.", ", ".join(map(str, cases)))
    items = {length: [each for own in kinds.values() for each in own] for length, kinds in cases.items()}
    answered, left_out = answer_by_length(model, tokenizer, items, batch_size)
    predictions = []
    for length, results in answered.items():
        kinds = (kind for kind, own in cases[length].items() for _ in own)
        predictions += [{**each, "kind": kind} for each, kind in zip(results["predictions"], kinds, strict=True)]
    frame, by_kind = pd.DataFrame(predictions, columns=["kind", "length", "exact_match"]), {}
    for kind in KINDS:
        if len(own := frame[frame["kind"] == kind]):
            by_kind[kind] = {str(length): _mean(each) for length, each in own.groupby("length")}
    means = _mean(frame) if predictions else {"items": 0}
    return {**means, "by_kind": by_kind, "left_out": left_out, "predictions": predictions}


def _mean(items: pd.DataFrame) -> dict[str, Any]:
    return {"exact_match": float(items["exact_match"].mean()), "items": len(items)}


def table(hard: dict[str, Any]) -> Table:
    """A row for each kind, and a column for each length."""
    lengths = sorted({length for own in hard["by_kind"].values() for length in own}, key=int)
    grid = Table("kind", title="Exact match on hard cases, by length", box=box.SIMPLE_HEAD, padding=(0, 0, 0, 2))
    for length in lengths:
        grid.add_column(length, justify="right")
    for kind, own in hard["by_kind"].items():
        grid.add_row(kind, *(f"{own[length]['exact_match']:.2f}" if length in own else "" for length in lengths))
    return grid
