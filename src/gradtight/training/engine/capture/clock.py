"""Seeing a step read the clock, the one value that changes with nothing in the program to show it."""

import datetime
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from gradtight.training.engine.capture.guard import Guard
from gradtight.training.engine.capture.obstacles import is_infrastructure

_CLOCKS = (time, datetime, datetime.datetime, datetime.date)


@contextmanager
def reporting_clock(guard: Guard, report: Callable[[], None]) -> Iterator[None]:
    """Inside, `report` is called when the program's own code asks for the time. `logging` may ask."""
    # A profile function slows every call, and a profiler that is running could not be put back.
    if not any(map(guard.reaches, _CLOCKS)) or sys.getprofile() is not None:
        yield
        return

    def look(frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and _tells_time(function) and not is_infrastructure(frame.f_globals.get("__name__")):
            report()

    sys.setprofile(look)
    try:
        yield
    finally:
        sys.setprofile(None)


def _tells_time(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    return any(owner is each for each in _CLOCKS) and function.__name__ != "sleep"
