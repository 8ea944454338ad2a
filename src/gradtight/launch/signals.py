"""Let the program get each signal once, as if the launcher did not stand before it."""

import signal
import subprocess
import sys
import threading
from types import FrameType
from typing import Any, Self

ENDING = ("SIGINT", "SIGTERM", "SIGHUP")
# Schedulers such as Slurm send these to ask for a checkpoint.
OTHERS = ("SIGUSR1", "SIGUSR2")
WITNESS_SECONDS = 0.5


class SignalRelay:
    """Keeps the launcher alive through a signal, so that it can report, and passes the signal on.

    Ctrl-C goes to the whole process group, and passing it on would interrupt the program twice. `kill PID`
    reaches the launcher alone. An idle process in the group tells the two apart: it dies of the first.
    """

    def __init__(self) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self.interrupted = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._witness = _start_witness()
        if threading.current_thread() is threading.main_thread():
            for number in signal.Signals:
                # An ignored signal, as under nohup, must stay ignored for the program to inherit that.
                if number.name in ENDING + OTHERS and signal.getsignal(number) is not signal.SIG_IGN:
                    self._previous[number] = signal.signal(number, self._relay)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)
        self._witness.communicate()

    def _relay(self, number: int, frame: FrameType | None) -> None:
        self.interrupted |= signal.Signals(number).name in ENDING
        try:
            self._witness.wait(WITNESS_SECONDS)
        except subprocess.TimeoutExpired:
            if self.child is not None:
                self.child.send_signal(number)
        else:
            dead, self._witness = self._witness, _start_witness()
            dead.communicate()


def _start_witness() -> subprocess.Popen[bytes]:
    idle = [sys.executable, "-I", "-S", "-c", "input()"]
    return subprocess.Popen(idle, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
