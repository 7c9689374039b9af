"""The one thread that runs the model. The choices that are waiting share a call of `generate()`."""

import logging
import threading
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from numvalue.errors import NumValueError
from numvalue.inference.answers import write_together
from numvalue.inference.complete import fitting_batches
from numvalue.inference.echo import echo_rows
from numvalue.inference.rows import Row, context_length
from numvalue.inference.scoring import likelihoods
from numvalue.shipping.prompts import Choice, Scored

logger = logging.getLogger(__name__)

_MOST_ROWS, _MOST_TOKENS = 64, 16_384  # of a batch, and of its padded prompts
_SCORED_ROWS = 8
_PATIENCE = 0.02  # seconds, for each further client that is likely to ask again


class Piece(NamedTuple):
    """More of a choice's answer. After the `last` one, the model's thread leaves the choice alone."""

    choice: Choice
    text: str
    last: bool


@dataclass
class _Job:
    choice: Choice
    streams: bool
    send: Callable[[Piece], None]
    sent: int = 0  #: characters
    done: bool = False

    def report(self, *, scored: bool = False) -> None:
        """Log-probabilities come from the whole answer, so a choice that has them comes in one piece."""
        answer, whole = self.choice.answer, self.choice.top is not None
        if self.done or (whole and not scored and not answer.error):
            return
        self.done = not answer.goes_on
        if self.done or (self.streams and answer.settled > self.sent):
            self.send(Piece(self.choice, answer.written.text[self.sent : answer.settled], self.done))
            self.sent = answer.settled


class Batcher:
    """Takes choices in the order of their coming, until it is closed."""

    def __init__(self, model: Any, spelled: Sequence[bytes], pad: int) -> None:
        self._model, self._spelled, self._pad = model.eval(), spelled, pad
        self._waiting: deque[_Job] = deque()
        self._changed, self._closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._work, name="model", daemon=True)
        self._thread.start()

    def submit(self, choices: Sequence[Choice], streams: bool, send: Callable[[Piece], None]) -> None:
        """`send` is called in the model's thread."""
        with self._changed:
            self._waiting.extend(_Job(choice, streams, send) for choice in choices)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _work(self) -> None:
        answered = 0
        while not self._closed:
            answered = self._answer(self._take(answered))

    def _take(self, answered: int) -> list[_Job]:
        """Those who were just `answered` tend to ask again at once. Without them, batches would stay half full."""
        with self._changed:
            expected = min(answered + len(self._waiting), _MOST_ROWS)
            self._changed.wait_for(lambda: self._waiting or self._closed)
            while len(self._waiting) < expected and self._changed.wait(_PATIENCE):
                pass
            jobs: list[_Job] = []
            width = 0
            while self._waiting and len(jobs) < _MOST_ROWS:
                if (answer := self._waiting[0].choice.answer).abandoned:
                    self._waiting.popleft()
                    continue
                width = max(width, len(answer.question.ids))
                if jobs and width * (len(jobs) + 1) > _MOST_TOKENS:
                    break
                jobs.append(self._waiting.popleft())
            return jobs

    def _answer(self, jobs: list[_Job]) -> int:
        writing = [job for job in jobs if job.choice.answer.goes_on]
        questions = [job.choice.answer.question for job in writing]
        sizes, budgets = [each.size for each in questions], [each.budget for each in questions]
        for batch in fitting_batches(sizes, budgets, _MOST_ROWS, context_length(self._model.config)):
            self._write([writing[at] for at in batch])
        for job in jobs:
            try:
                if job.choice.top is not None and not job.choice.answer.error:
                    self._score(job.choice)
            except Exception as error:
                _fail(job, error)
            job.report(scored=True)
        return len(jobs)

    def _write(self, jobs: list[_Job]) -> None:
        def report() -> None:
            for job in jobs:
                if self._closed:
                    job.choice.answer.abandoned = True
                job.report()

        if not (jobs := [job for job in jobs if job.choice.answer.goes_on]):
            return
        try:
            return write_together(self._model, [job.choice.answer for job in jobs], self._pad, report)
        except Exception as error:
            for job in jobs:
                if job.choice.answer.goes_on and (len(jobs) == 1 or job.choice.answer.ids):
                    _fail(job, error)
        for job in jobs:  # one prompt may have spoiled it for all, or they were too many for the memory
            self._write([job])

    def _score(self, choice: Choice) -> None:
        answer, echo = choice.answer, choice.echo
        pieces = answer.written.pieces()
        if echo.ids and answer.ids and not pieces:  # a harness drops the last entry, as that of the one token written
            pieces = [""]
        written = answer.ids[: len(pieces)]
        rows = echo_rows(self._model, list(echo.ids), self._spelled) if echo.ids else []
        rows.append(Row(answer.question.ids, written))
        scores: list[tuple[float | None, dict[int, float]]] = [(None, {})] * bool(echo.ids)
        for start in range(0, len(rows), _SCORED_ROWS):
            if answer.abandoned or self._closed:
                return
            some = rows[start : start + _SCORED_ROWS]
            for found in likelihoods(self._model, some, _SCORED_ROWS, given=True, top=choice.top):
                scores += zip((-loss for loss in found.losses), found.likeliest, strict=True)
        tokens = zip([*echo.ids, *written], [*echo.pieces, *pieces], scores, strict=True)
        choice.scored = [Scored(token, piece, *score) for token, piece, score in tokens]


def _fail(job: _Job, error: Exception) -> None:
    problem = str(error) if isinstance(error, NumValueError) else f"{type(error).__name__}: {error}"
    logger.warning("The model failed on a request. %s", problem)
    job.choice.answer.error = problem
    job.report()
