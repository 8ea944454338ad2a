"""The reasons to save that arrive from outside the loop: signals and the clock."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from gradtight.training.distributed.world import rank, world, world_size
from gradtight.training.fit.data.shield import NOTICES

_TIMER = 1
_SIGNALS = 2  # In a poll a signal's number is raised by this, so that any signal wins over the timer.


class Poll:
    """The largest of the ranks' numbers, a call late: no rank waits for an answer within a step."""

    def __init__(self) -> None:
        self._open: tuple[Any, torch.Tensor] | None = None

    def exchange(self, number: int) -> int:
        """Hand in this rank's number and get the last call's result; in one process, the number itself."""
        if world_size() == 1:
            return number
        result = self.close()
        numbers = torch.tensor(number, device="cpu")
        (group,) = world().groups_for(numbers.device)
        self._open = dist.all_reduce(numbers, dist.ReduceOp.MAX, group, async_op=True), numbers
        return result

    def close(self) -> int:
        """The result that is still outstanding, or 0."""
        if self._open is None:
            return 0
        (work, numbers), self._open = self._open, None
        work.wait()
        return int(numbers)


class Alarms:
    """Holds back signals until a step is whole, and lets all ranks hear of them at one step."""

    def __init__(self, minutes: float | None) -> None:
        self._seconds = None if minutes is None else 60 * minutes
        self._since = time.monotonic()
        self._poll = Poll()
        self._received = 0
        self._previous: dict[int, Any] = {}
        self.signal = 0

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM, *NOTICES):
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
            if not self.is_only_a_notice(number):
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    def is_only_a_notice(self, number: int) -> bool:
        """Whether the program has its own handler for this signal, which then decides if the run ends."""
        return number in NOTICES and callable(self._previous.get(number))

    def pass_on_notice(self) -> None:
        """After the save. If the program's handler returns, training goes on."""
        if self.is_only_a_notice(number := self.signal):
            self._poll.close()  # It would report the same signal again.
            self.signal = 0
            if self._received == number:
                self._received = 0
            self._previous[number](number, None)

    def ring(self) -> bool:
        """Whether to save now. After a signal, `signal` is its number. Every rank calls it at every step."""
        reason = self._poll.exchange(self._received + _SIGNALS if self._received else self._timer())
        if reason > _TIMER:
            self.signal = reason - _SIGNALS
        return reason > 0

    def settle(self) -> None:
        """Agree on a signal that came too late for a poll."""
        self._poll.close()
        self.signal = max(world().all_gather(self._received))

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
        if not (self._received and self.is_only_a_notice(number)):
            self._received = number
