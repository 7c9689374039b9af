"""Signals. The first one waits until the step is done and saved."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from numvalue import processes

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """A run that a signal has stopped. The message says how to go on."""

    def __init__(self, message: str, number: int, *, at_once: bool) -> None:
        super().__init__(message)
        self.status = 128 + number  #: as a shell reports that signal
        self.at_once = at_once  #: False if all processes have stopped together


class Interrupts:
    def __init__(self, resume_command: str) -> None:
        self._hint = f"Go on with: {resume_command}"
        self._received = 0
        self._deferring = True
        self._pid = os.getpid()

    @contextmanager
    def handled(self) -> Iterator[None]:
        """Keep the first signal for `agreed`. Only a main thread gets signals, and an ignored one stays so."""
        numbers = _SIGNALS if threading.current_thread() is threading.main_thread() else ()
        former = {number: signal.getsignal(number) for number in numbers}
        former = {number: handler for number, handler in former.items() if handler not in (signal.SIG_IGN, None)}
        for number in former:
            signal.signal(number, self._receive)
        try:
            yield
        finally:
            for number, handler in former.items():
                signal.signal(number, handler)

    def agreed(self) -> int:
        """The signal that any process has received, or 0. Every process must ask."""
        return max(processes.gather(self._received))

    def stop_deferring(self) -> None:
        """From here on nothing is left to save, so a signal stops the run at once."""
        self._deferring = False
        if number := self.agreed():
            raise self.stopped("Stopped with the model saved, but not yet scored.", number)

    def stopped(self, what: str, number: int, *, at_once: bool = False) -> Interrupted:
        return Interrupted(f"{what} {self._hint}", number, at_once=at_once)

    def _receive(self, number: int, frame: Any) -> None:
        if os.getpid() != self._pid:  # a data worker that has only just been forked
            return
        # Schedulers send SIGTERM to both launcher and process. torchrun turns a second Ctrl-C into SIGTERM.
        again = self._received and signal.SIGINT in (number, self._received)
        if again or not self._deferring:
            raise self.stopped("Stopped at once.", number, at_once=True)
        if not self._received and processes.is_main():
            os.write(2, b"\nStopping after this step, with a checkpoint. Ctrl-C again stops at once.\n")
        self._received = number
