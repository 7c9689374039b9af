"""The returned logits: the backbone's, with the head's share of a number moved to the tokens of its result.

Whether a number comes, and after a space or not, stays the backbone's choice. So the head changes no other token's
logit until it has begun to write. Each token that it then writes raises its share, by Bayes' rule, and a token that it
would not have written ends it.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from numvalue.calculator.configuration import CalculatorConfig
from numvalue.calculator.head import Head
from numvalue.calculator.programs import COPY, PROGRAMS, run
from numvalue.calculator.reader import Start
from numvalue.calculator.scan import Scan, State
from numvalue.calculator.tokens import Tokens
from numvalue.calculator.values import Result, spelled

_LEAST_OPENING = math.log(1e-3)  # where the backbone gives a number less than this, the head is not asked
_MOST_PROGRAMS, _LEAST_PROGRAM = 16, 1e-3  # those that are run
_SUREST, _MOST_ODDS = 0.9999, 30.0  # so that no text becomes impossible


@dataclass(frozen=True)
class Calculation:
    """A number that the head wrote. `operation` is one of `+ - × ÷`, `expression`, or `copy` for a repeated one."""

    result: str
    operation: str
    operands: tuple[str, ...]
    formula: str
    probability: float
    rounded: bool

    def __str__(self) -> str:
        what = f"copied {self.result}" if self.operation == COPY else f"{self.formula} = {self.result}"
        return f"{what}  (probability {self.probability:.2f}{', rounded' * self.rounded})"


class Writing(NamedTuple):
    calculation: Calculation
    rest: bytes  #: of its text
    odds: float  #: the log-odds that the head is writing, and not the backbone
    marked: bool = False  #: whether a point or a comma has followed the whole text


@torch.no_grad()
def mix(
    logits: Tensor, needed: np.ndarray, scan: Scan, state: State, head: Head, tokens: Tokens, config: CalculatorConfig
) -> list[list[Calculation]]:
    """Change `logits` (N, V) at the `needed` positions in place, and return the calculations that each row has."""
    places = [divmod(each, scan.ids.shape[1]) for each in needed.tolist()]
    begun = _calculations(logits, places, scan, state, head, tokens, config)
    done: list[list[Calculation]] = [[] for _ in scan.ids]
    for at, (row, column) in enumerate(places):
        if not scan.real[row, column]:
            continue
        writing = state.writing[row].get(scan.ids[row, column]) if scan.since[row, column] < column else None
        state.writing[row] = following = dict[int, Writing]()
        if calculation := begun.get(at):
            odds = math.log(calculation.probability / (1 - calculation.probability))
            for space in scan.starts[row, column].spaces:
                whole = Writing(calculation, space + calculation.result.encode(), odds)
                following |= _write(logits[at], tokens.openers[space], whole, tokens)
        elif writing and writing.rest:
            following |= _write(logits[at], slice(None), writing, tokens)
            cut = column == scan.ids.shape[1] - 1 and len(writing.rest) < len(writing.calculation.result)
            done[row] += [writing.calculation] * cut
        elif writing:
            following |= _end(logits[at], writing, tokens)
            done[row] += [writing.calculation] * (not writing.marked)
    return done


def _calculations(
    logits: Tensor, places: Any, scan: Scan, state: State, head: Head, tokens: Tokens, config: CalculatorConfig
) -> dict[int, Calculation]:
    """By index in `places`, where the head is sure enough of one value."""
    if not (asked := [at for at, place in enumerate(places) if place in scan.starts]):
        return {}
    opening = (logits[:, list(tokens.opening)].logsumexp(1) - logits.logsumexp(1)).tolist()
    if not (asked := [at for at in asked if opening[at] > _LEAST_OPENING]):
        return {}
    starts = [scan.starts[places[at]] for at in asked]
    gate, programs = head(state.reads, [(places[at][0], scan.cached + places[at][1]) for at in asked], starts)
    chances, indices = (gate.sigmoid()[:, None] * programs.exp()).topk(_MOST_PROGRAMS)
    found = (_likeliest(*each, config) for each in zip(starts, indices.tolist(), chances.tolist(), strict=True))
    return {at: calculation for at, calculation in zip(asked, found, strict=True) if calculation}


def _likeliest(start: Start, indices: list[int], chances: list[float], config: CalculatorConfig) -> Calculation | None:
    """Programs with one value count together, and the likeliest of them names the calculation."""
    if sum(chances) <= config.threshold:
        return None
    totals, results = defaultdict[Fraction, float](float), dict[Fraction, Result]()
    for index, chance in zip(indices, chances, strict=True):
        result = chance > _LEAST_PROGRAM and run(PROGRAMS[index], start.operands, start.expression, config.max_digits)
        if result:
            totals[result.value] += chance
            results.setdefault(result.value, result)
    for value, operation, operands, formula in results.values():
        if (probability := min(totals[value], _SUREST)) > config.threshold:
            text = (formula, False) if operation == COPY else spelled(value, operands, config.max_digits)
            names = tuple(each.text for each in operands)
            return text and Calculation(text[0], operation, names, formula, probability, text[1])
    return None


def _write(logits: Tensor, among: Any, writing: Writing, tokens: Tokens) -> dict[int, Writing]:
    """The head takes its share of the tokens `among`. Of several that fit its text, it prefers as the backbone does."""
    if not (ids := tokens.beginning(writing.rest)):
        return {}
    own = logits[among].logsumexp(0) + logits[ids].log_softmax(0) + _log_share(writing.odds)
    logits[among] += _log_share(-writing.odds)
    odds = (own - logits[ids]).clamp(max=_MOST_ODDS).tolist()
    logits[ids] = torch.logaddexp(logits[ids], own)
    pairs = zip(ids, odds, strict=True)
    return {index: writing._replace(rest=writing.rest[len(tokens.text(index)) :], odds=each) for index, each in pairs}


def _end(logits: Tensor, writing: Writing, tokens: Tokens) -> dict[int, Writing]:
    """The head's share goes to the tokens that add no digit. After a point or a comma it does so once more."""
    total, digits = logits.logsumexp(0), logits[tokens.going_on]
    logits[tokens.going_on] = -math.inf
    odds = writing.odds + float(total - logits.logsumexp(0))
    logits += _log_share(-writing.odds) - _log_share(-odds)
    logits[tokens.going_on] = digits + _log_share(-writing.odds)
    marks = [] if writing.marked else [*tokens.beginning(b"."), *tokens.beginning(b",")]
    return dict.fromkeys(marks, writing._replace(odds=min(odds, _MOST_ODDS), marked=True))


def _log_share(odds: float) -> float:
    return -float(np.logaddexp(0, -odds))
