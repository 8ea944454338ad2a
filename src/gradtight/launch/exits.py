"""Every way in which a Python process can end and still run code first."""

import atexit
import builtins
import dis
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import wraps
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any, NoReturn

from gradtight.probe.sites import frames


class Exits:
    """Calls `finish` as the process ends, and `abandon` if it turns out to be a DataLoader's worker.

    `finish` gets the error that ends it, which is a `SystemExit` for a bare status other than 0.
    """

    def __init__(self, finish: Callable[[BaseException | None], None], abandon: Callable[[], None]) -> None:
        self._finish = finish
        self._abandon = abandon
        self._finishing = False
        self._terminated = False
        # The main thread's last call of `sys.exit`: its argument, and the program's outermost frame.
        self._last_exit: tuple[Any, FrameType] | None = None

    def install(self) -> None:
        # Python leaves an uncaught exception there, whoever owns `sys.excepthook`.
        atexit.register(lambda: self.finish(getattr(sys, "last_value", None) or self._failed_exit()))
        sys.exit = self._noting_status(sys.exit)
        if quitter := getattr(builtins, "exit", None):  # `python -S` has none
            type(quitter).__call__ = self._noting_status(type(quitter).__call__, position=1)
        self._wrap_hard_exit()
        self._wrap_multiprocessing()
        in_main_thread = threading.current_thread() is threading.main_thread()
        if in_main_thread and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def finish(self, error: BaseException | None) -> None:
        self._finishing = True
        try:
            self._finish(error)
        finally:
            self._finishing = False
            if self._terminated:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal.raise_signal(signal.SIGTERM)

    def _on_sigterm(self, number: int, frame: FrameType | None) -> None:
        # A program that installs its own handler and chains to this one (Lightning does) decides
        # for itself when to end.
        if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            self._terminated = True
            if not self._finishing:
                self.finish(None)

    def _noting_status(self, leave: Callable[..., Any], position: int = 0) -> Callable[..., Any]:
        """Python tells exit handlers nothing of the status."""

        @wraps(leave)
        def noting(*args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is threading.main_thread():
                self._last_exit = next(iter(args[position:]), None), frames()[-1]
            return leave(*args, **kwargs)

        return noting

    def _failed_exit(self) -> SystemExit | None:
        """A program that has caught the exit, as one round `argparse` may, has reached its outermost `return`."""
        if self._last_exit is None:
            return None
        status, frame = self._last_exit
        returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return SystemExit(status) if status and not returned else None

    def _wrap_hard_exit(self) -> None:
        hard_exit = os._exit

        def _exit(status: int) -> NoReturn:
            try:
                self.finish(_cause(sys.exception() or SystemExit(status)))
            finally:
                hard_exit(status)

        os._exit = _exit

    def _wrap_multiprocessing(self) -> None:
        # `_bootstrap` is private, but it is the one caller of a subclass's `run`, and it swallows the
        # exception that ended the child.
        bootstrap = BaseProcess._bootstrap  # type: ignore[attr-defined]

        def _bootstrap(child: Any, *args: Any, **kwargs: Any) -> Any:
            if loads_data(child):
                self._abandon()
            else:
                child.run = self._finishing_on_error(child.run)
            return bootstrap(child, *args, **kwargs)

        BaseProcess._bootstrap = _bootstrap  # type: ignore[attr-defined]

    def _finishing_on_error(self, run: Callable[[], None]) -> Callable[[], None]:
        def watched_run() -> None:
            try:
                run()
            except BaseException as error:
                self.finish(_cause(error))
                raise

        return watched_run


def _cause(error: BaseException | None) -> BaseException | None:
    """The exception behind an exit: torch's `spawn` catches a child's error and calls `sys.exit(1)`."""
    if isinstance(error, SystemExit):
        return (error.__context__ or error) if error.code else None
    return error


def loads_data(child: BaseProcess) -> bool:
    # `get_worker_info` is only set later, once the worker is running the user's code.
    module = getattr(getattr(child, "_target", None), "__module__", None)
    return str(module).startswith("torch.utils.data.")
