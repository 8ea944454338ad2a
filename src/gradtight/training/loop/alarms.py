"""The reasons to save that arrive from outside the loop: signals and the clock."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

from gradtight.training.replicas.world import Poll, from_all, rank

_TIMER = 1  # Below both signals' numbers, so that in a poll a signal wins.


class Alarms:
    """Holds back SIGTERM and Ctrl-C until a step is whole, and lets all ranks hear of them at one step."""

    def __init__(self, minutes: float | None) -> None:
        self._seconds = None if minutes is None else 60 * minutes
        self._since = time.monotonic()
        self._poll = Poll()
        self._received = 0
        self._previous: dict[int, Any] = {}
        self.signal = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    self._previous[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Hand a signal on to whatever would have handled it, and end the run."""
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        number = self.signal or self._received
        if kind is None and number:
            if callable(handler := self._previous.get(number)):
                handler(number, None)
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def ring(self) -> bool:
        """Whether to save now. After a signal, `signal` is its number. Every rank calls it at every step."""
        reason = self._poll.exchange(self._received or self._timer())
        if reason > _TIMER:
            self.signal = reason
        return reason > 0

    def settle(self) -> None:
        """Agree on a signal that came too late for a poll."""
        self._poll.close()
        self.signal = max(from_all(self._received))

    def restart_timer(self) -> None:
        self._since = time.monotonic()

    def _timer(self) -> int:
        if self._seconds is None or time.monotonic() - self._since < self._seconds or rank() > 0:
            return 0
        self.restart_timer()
        return _TIMER

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        self._received = number
