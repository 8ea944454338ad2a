"""The reasons to save that arrive from outside the loop: signals and the clock."""

import signal
import threading
import time
from types import FrameType
from typing import Any, Self

import torch
import torch.distributed as dist

from gradtight.training.distributed.world import rank, world, world_size
from gradtight.training.fit.data.worker_signals import NOTICES

_TIMER = 1
_SIGNALS = 2  # In a poll a signal's number is raised by this, so that any signal wins over the timer.


def on_any_rank(flag: bool) -> bool:
    """All ranks must call it. It waits for their hosts, and for no device."""
    if world_size() == 1:
        return flag
    found = torch.tensor(int(flag), device="cpu")
    (group,) = world().groups_for(found.device)
    dist.all_reduce(found, dist.ReduceOp.MAX, group)
    return bool(found)


class Signals:
    """Holds back signals until a step is whole, and lets all ranks hear of them at one step."""

    def __init__(self, minutes: float | None) -> None:
        self._seconds = None if minutes is None else 60 * minutes
        self._since = time.monotonic()
        self._poll: tuple[Any, torch.Tensor] | None = None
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
            if not self._is_only_a_notice(number):
                raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    @property
    def ends_run(self) -> bool:
        return bool(self.signal) and not self._is_only_a_notice(self.signal)

    def _is_only_a_notice(self, number: int) -> bool:
        """Whether the program has its own handler for this signal, which then decides if the run ends."""
        return number in NOTICES and callable(self._previous.get(number))

    def pass_on_notice(self) -> None:
        """After the save. If the program's handler returns, training goes on."""
        if self._is_only_a_notice(number := self.signal):
            self._read_poll()  # It would report the same signal again.
            self.signal = 0
            if self._received == number:
                self._received = 0
            self._previous[number](number, None)

    def ask_to_save(self) -> bool:
        """After a signal, `signal` is its number. Every rank calls it at every step."""
        reason = self._received + _SIGNALS if self._received else self._timer()
        if world_size() > 1:  # The ranks' largest reason arrives a step late, so that none waits for it.
            mine, reason = torch.tensor(reason, device="cpu"), self._read_poll()
            (group,) = world().groups_for(mine.device)
            self._poll = dist.all_reduce(mine, dist.ReduceOp.MAX, group, async_op=True), mine
        if reason > _TIMER:
            self.signal = reason - _SIGNALS
        return reason > 0

    def settle(self) -> None:
        """Agree on a signal that came too late for a poll."""
        self._read_poll()
        self.signal = max(world().all_gather(self._received))

    def restart_timer(self) -> None:
        self._since = time.monotonic()

    def _read_poll(self) -> int:
        if self._poll is None:
            return 0
        (work, reason), self._poll = self._poll, None
        work.wait()
        return int(reason)

    def _timer(self) -> int:
        if self._seconds is None or time.monotonic() - self._since < self._seconds or rank() > 0:
            return 0
        self.restart_timer()
        return _TIMER

    def _receive(self, number: int, frame: FrameType | None) -> None:
        if number == self._received == signal.SIGINT:
            raise KeyboardInterrupt  # A second Ctrl-C does not wait.
        if not (self._received and self._is_only_a_notice(number)):
            self._received = number
