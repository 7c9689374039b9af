"""The figures behind the pictures. Right and wrong always come from free-running generation."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.baselines.model import RivalConfig
from numvalue.data import Example
from numvalue.data.nupa.tasks import TASKS
from numvalue.eval import answers
from numvalue.eval.metrics import digit_parts, free_form
from numvalue.eval.quantities import final_answers, has_value
from numvalue.eval.runner import evaluate
from numvalue.inference.rows import encode, evaluating
from numvalue.inference.scoring import completion_logits
from numvalue.modeling.configuration import has_num_token
from numvalue.tokenization.spelling import token_bytes

_VALUE_DIGITS = 3


class Measures(NamedTuple):
    values: np.ndarray | None  #: (N, E) f(x) for 0, 1, 2, ...
    digits: np.ndarray | None  #: (10, E) the embeddings of the digits' tokens
    answers: pd.DataFrame  #: `right`, and the reference's `last_digit`
    places: pd.DataFrame  #: for each digit of a reference: its `place`, a power of ten, and whether it came out `right`
    #: For each digit that the model wrote, up to its first mistake: the `digit`, its `confidence`, and `right`.
    written: pd.DataFrame
    #: For each answer's first number: `task`, `right`, and the cosine of proj(h) with its `own` f(x) and an `other`.
    projections: pd.DataFrame


@torch.no_grad()
def measure(model: Any, tokenizer: Any, examples: Sequence[Example], batch_size: int) -> Measures:
    predictions = evaluate(model, tokenizer, examples, batch_size=batch_size)["predictions"]
    spelled = token_bytes(tokenizer.backend_tokenizer)
    finals = []
    places: list[tuple[int, bool]] = []
    for example, record in zip(examples, predictions, strict=True):
        texts = [example.completion, record["prediction"]]
        if example.task not in TASKS and (pair := final_answers(record))[0]:
            texts = list(map(answers.canonical, pair) if free_form(example) else pair)
        places += by_place(*texts)
        if last := "".join(part for at, part in enumerate(digit_parts(texts[0])) if at % 3 < 2)[-1:]:
            finals.append((has_value(record), int(last)))
    references = [_respaced(each, record["generated"]) for each, record in zip(examples, predictions, strict=True)]
    with evaluating(model):
        written, vectors = _along_references(model, tokenizer, references, spelled, batch_size)
        values, digits = _value_vectors(model), _digit_vectors(model, spelled)
    return Measures(
        values,
        digits,
        pd.DataFrame(finals, columns=["right", "last_digit"]),
        pd.DataFrame(places, columns=["place", "right"]),
        pd.DataFrame(written, columns=["digit", "confidence", "right"]),
        _projections(vectors, predictions),
    )


def by_place(reference: str, prediction: str) -> Iterator[tuple[int, bool]]:
    """Numbers are paired in order, and exponents left out. `12.5` and `2.5` give (0, True), (1, False), (-1, True)."""
    for at, (true, written) in enumerate(zip_longest(digit_parts(reference), digit_parts(prediction), fillvalue="")):
        if at % 3 == 0:
            yield from ((place, written[::-1][place : place + 1] == digit) for place, digit in enumerate(true[::-1]))
        elif at % 3 == 1:
            yield from ((-1 - place, written[place : place + 1] == digit) for place, digit in enumerate(true))


def _respaced(example: Example, generated: str) -> Example:
    """With the spaces that the model put before its answer. Scoring ignores them, so they are no mistake."""
    if example.turns:
        return example
    spaces = generated[: len(generated) - len(generated.lstrip(" "))]
    return replace(example, prompt=example.prompt.rstrip(" "), completion=spaces + example.completion.lstrip(" "))


def _value_vectors(model: Any) -> np.ndarray | None:
    if not has_num_token(config := model.config) or config.encoder == "constant":
        return None
    digits = min(filter(None, (_VALUE_DIGITS, config.max_digits, config.max_integer_digits)))
    return np.asarray(model.embed_numbers(list(map(str, range(10**digits)))).float().cpu())


def _digit_vectors(model: Any, spelled: dict[int, bytes]) -> np.ndarray | None:
    ids = {text: index for index, text in sorted(spelled.items())}
    digits = [ids.get(b"%d" % digit) for digit in range(10)]
    if None in digits:
        return None
    return np.asarray(model.get_input_embeddings()(torch.tensor([digits], device=model.device))[0].float().cpu())


def _along_references(
    model: Any, tokenizer: Any, examples: Sequence[Example], spelled: dict[int, bytes], size: int
) -> tuple[list[tuple[int, float, bool]], dict[int, Tensor]]:
    """Up to its first mistake, greedy decoding has written the reference. So one pass over that shows what it saw.

    Returns the rows of `Measures.written`, and by example, f(x) and proj(h) of the first number: (2, E).
    """
    written: list[tuple[int, float, bool]] = []
    vectors: dict[int, Tensor] = {}
    if isinstance(model.config, RivalConfig):
        return written, vectors
    rows = encode(examples, tokenizer, model.config)
    options = {"output_number_states": True} if has_num_token(model.config) and model.config.projection else {}
    for start in range(0, len(rows), size):
        batch = rows[start : start + size]
        logits, output = completion_logits(model, batch, True, **options)
        for row, scores in zip(batch, logits, strict=True):
            confidences, tokens = (each.tolist() for each in scores.softmax(1).max(1))
            for confidence, token, true in zip(confidences, tokens, row.completion, strict=True):
                if (last := spelled.get(token, b"")[-1:]).isdigit():
                    written.append((int(last), confidence, token == true))
                if token != true:
                    break
        if options:
            states = output.number_states
            pairs = torch.stack([states.embedded, states.projected], 1).float().cpu()
            for (at, column), pair in zip(states.positions.tolist(), pairs, strict=True):
                if column >= len(batch[at].prompt):
                    vectors.setdefault(start + at, pair)
    return written, vectors


def _projections(vectors: dict[int, Tensor], predictions: list[dict[str, Any]]) -> pd.DataFrame:
    """`other` is the mean over the task's other answers: a cosine that any number would get says nothing."""
    rows = [(predictions[at]["task"] or "", bool(predictions[at]["exact_match"])) for at in vectors]
    frame = pd.DataFrame(rows, columns=["task", "right"]).assign(own=np.nan, other=np.nan)
    if vectors:
        embedded, projected = F.normalize(torch.stack(list(vectors.values())), dim=2).double().numpy().swapaxes(0, 1)
        frame["own"] = (embedded * projected).sum(1)
        for members in map(np.asarray, frame.groupby("task").indices.values()):
            if len(members) > 1:
                others = (embedded[members].sum(0) - embedded[members]) / (len(members) - 1)
                frame.loc[members, "other"] = (others * projected[members]).sum(1)
    return frame
