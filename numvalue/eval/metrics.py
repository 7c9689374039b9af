"""Exact match, digit match and length error. Strings go in, and no value passes through a float."""

import re
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

from numvalue.data.example import Example
from numvalue.data.nupa import notation
from numvalue.data.nupa.tasks import TASKS
from numvalue.eval import answers
from numvalue.numerals import find_numbers

# For each type of answer: its official pattern, and the end at which each of its parts is aligned.
_ANSWERS = {
    notation.INTEGER: (re.compile(r"\d+"), "r"),
    notation.INDEX: (re.compile(r"\d+"), "r"),
    notation.FLOAT: (re.compile(r"\d+\.\d+"), "rl"),
    notation.FRACTION: (re.compile(r"\d+/\d+"), "rr"),
    notation.SCIENTIFIC: (re.compile(r"\d+\.\d+[eE][+-]?\d+"), "rlr"),
}
_PARTS = re.compile(r"\D*?(\d*)(?:\.(\d+))?(?:[eE]\D?(\d+))?")


class Scores(NamedTuple):
    exact_match: int
    digit_match: float  #: the share of the answer's digits that stand at their place in the prediction
    dlength: int  #: the difference between the two counts of digits


def score(example: Example, continuation: str, *, finished: bool = True) -> tuple[str, Scores]:
    """The prediction in what a model wrote after the example's prompt, and its scores."""
    answer = example.completion.strip()
    if (expected := free_form(example)) is not None:
        prediction = answers.final_answer(continuation, finished=finished)
        return prediction, score_value(prediction, expected)
    if example.task not in TASKS:
        return continuation.strip(), score_text(continuation.strip(), answer)
    kind = TASKS[example.task].answer
    text = continuation if example.turns else example.prompt.rstrip(" ") + continuation
    prediction = extract(kind, text.split(" = ", 1)[-1])
    return prediction, score_nupa(kind, prediction, answer)


def free_form(example: Example) -> str | None:
    """The final answer of an example that is scored by value, and None for any other."""
    return None if example.task in TASKS else answers.reference(example.completion)


def score_value(prediction: str, answer: str) -> Scores:
    """The metrics for a final answer, which may be spelled in any way. An empty prediction is a miss."""
    if prediction and answers.same_value(prediction, answer):
        return Scores(1, 1.0, 0)
    return score_text(answers.canonical(prediction), answers.canonical(answer))._replace(exact_match=0)


def extract(kind: str, text: str) -> str:
    """NUPA's official extraction: the answer type's pattern at the start of `text`, without signs."""
    match = _ANSWERS[kind][0].match(text.strip())
    return match[0].replace("+", "").replace("-", "").replace("E", "e") if match else ""


def score_nupa(kind: str, prediction: str, answer: str) -> Scores:
    """NUPA's official metrics for an extracted prediction. `9123` against `123` gives (0, 1.0, 1)."""
    return _compare(prediction == answer, notation.parts(prediction), notation.parts(answer), _ANSWERS[kind][1])


def score_text(prediction: str, answer: str) -> Scores:
    """The same metrics for any text: it must be equal in full, and its numbers are compared in order."""
    predicted, expected = digit_parts(prediction), digit_parts(answer)
    return _compare(prediction == answer, predicted, expected, "rlr" * max(len(predicted), len(expected)))


def digit_parts(text: str) -> list[str]:
    """The whole digits, the decimals and the exponent's digits of each number in turn."""
    matches = (_PARTS.fullmatch(number.text.replace(",", "")) for number in find_numbers(text))
    return [part for match in matches if match for part in match.groups("")]


def _compare(exact: bool, predicted: Sequence[str], expected: Sequence[str], ends: str) -> Scores:
    equal = 0
    for (ours, theirs), end in zip(zip_longest(predicted, expected, fillvalue=""), ends, strict=False):
        step = -1 if end == "r" else 1
        equal += sum(a == b for a, b in zip(ours[::step], theirs[::step], strict=False))
    digits = sum(map(len, expected))
    return Scores(int(exact), equal / digits if digits else float(exact), abs(sum(map(len, predicted)) - digits))
