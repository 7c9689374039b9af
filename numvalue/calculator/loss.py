"""The training loss, which needs no labelled operations.

With a gate g, a written number's likelihood is g times the probability of all programs that give it, plus 1 - g times
the backbone's probability of its tokens. No threshold applies, or an untrained head would get no gradient.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from numvalue.calculator.head import NEVER, Head
from numvalue.calculator.programs import COPY, PROGRAMS, giving
from numvalue.calculator.reader import Start, written_number
from numvalue.calculator.scan import Scan
from numvalue.calculator.tokens import Tokens, space_of
from numvalue.devices import upload
from numvalue.losses.targets import Targets

_IN_NUMBERS = b"0123456789.,eE+-"


class Lesson(NamedTuple):
    """How a recipe's batch differs from plain training."""

    #: For made-up text, the nats by which the backbone's term is lowered, or the head would leave easy cases to it.
    #: The backbone then learns to copy numbers all the same, so that it can stand in where the head is unsure.
    handicap: float = 0.0
    #: (M, V) logits at the labels. The backbone is held to these, in place of learning the text.
    teacher: Tensor | None = None
    teacher_weight: float = 1.0


class _Case(NamedTuple):
    """A start after which the text has a token that can begin a number."""

    place: tuple[int, int]
    start: Start
    space: bytes
    size: int  #: the labels that the two terms cover: those of the number, if a program gives it
    ended: bool  #: whether the token after the number is among them
    programs: list[int]


def training_loss(
    logits: Tensor, targets: Targets, scan: Scan, reads: Tensor, head: Head, tokens: Tokens, limit: int, lesson: Lesson
) -> dict[str, Tensor]:
    """From the backbone's `logits` (M, V) at the labels: its own loss, and what the head adds or saves."""
    logs = logits.float().log_softmax(1)
    chosen = logs.gather(1, targets.ids.to(logs.device)[:, None])[:, 0]
    if lesson.teacher is None:
        own = -chosen.sum()
    else:
        kept = lesson.teacher.float().log_softmax(1)
        own = lesson.teacher_weight * F.kl_div(logs, kept, reduction="sum", log_target=True)
        logs, chosen = logs.detach(), chosen.detach()
    if not (cases := list(_cases(scan, targets.counted, tokens, limit))):
        nothing = sum(weight.sum() for weight in head.parameters()) * 0  # DDP waits for each weight's gradient
        return {"backbone": targets.share(own), "head": targets.share(torch.as_tensor(nothing))}

    index = targets.counted.cumsum().reshape(targets.counted.shape) - 1  # of each position, among the labels
    first = np.array([index[case.place] for case in cases])
    covered, right = np.zeros((len(cases), len(chosen)), np.float32), np.zeros((len(cases), len(PROGRAMS)), bool)
    for at, case in enumerate(cases):
        covered[at, first[at] : first[at] + case.size], right[at, case.programs] = 1, True
    facts = [(bool(case.space), case.ended, first[at], first[at] + case.size - 1) for at, case in enumerate(cases)]
    spaced, ended, opening, closing = upload(facts, logs.device, np.int64).T
    gate, programs = (each.to(logs.device) for each in head(reads, *zip(*(case[:2] for case in cases), strict=True)))
    matches = upload(right, logs.device)

    # Even where the head writes, the backbone decides that a number comes, and what follows it.
    at_opening = logs[opening]
    bare, after_space = (at_opening[:, tokens.openers[space]].logsumexp(1) for space in (b"", b" "))
    no_digit = logs[closing].index_fill(1, upload(tokens.going_on, logs.device), NEVER).logsumexp(1)
    around = torch.where(spaced == 1, after_space, bare) + (chosen[closing] - no_digit) * ended
    by_head = F.logsigmoid(gate) + programs.masked_fill(~matches, NEVER).logsumexp(1) + around
    unaided = (upload(covered, logs.device) * chosen).sum(1)
    mixed = torch.logaddexp(by_head, F.logsigmoid(-gate) + unaided - lesson.handicap * matches.any(1))
    copies = [
        bool(lesson.handicap and each.programs) and PROGRAMS[each.programs[0]].operation == COPY for each in cases
    ]
    # `own` holds `unaided`, and the mixture takes its place.
    saved = mixed - torch.where(upload(copies, logs.device), around, unaided)
    return {"backbone": targets.share(own), "head": targets.share(-saved.sum())}


def _cases(scan: Scan, counted: np.ndarray, tokens: Tokens, max_digits: int) -> Iterator[_Case]:
    for (row, column), start in scan.starts.items():
        if not counted[row, column] or (token := scan.ids[row, column + 1]) not in tokens.opening:
            continue
        if (space := space_of(tokens.text(token))) not in start.spaces:
            continue
        text, ends = b"", []
        for following in scan.ids[row, column + 1 : column + 2 * max_digits + 4]:
            text += tokens.text(following)
            ends.append(len(text))
            if text[1:].strip(_IN_NUMBERS):
                break
        number, end = written_number(text, max_digits) or (None, 0)
        count = ends.index(end) + 1 if end in ends else 0
        programs = giving(number, start.operands, start.expression, max_digits) if number and count else []
        if not programs:
            yield _Case((row, column), start, space, 1, False, [])
        elif counted[row, column : column + count].all():
            ended = bool(counted[row, column + count])
            yield _Case((row, column), start, space, count + ended, ended, programs)
