"""Why a step cannot be captured, and at which line of the user's."""

import inspect
import sys
import traceback
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

_INFRASTRUCTURE = {"torch", "numpy", *sys.stdlib_module_names}

USE_A_TENSOR = "Keep the value in a tensor on the device, and change it in place between steps: `weight.fill_(x)`."


class Line(NamedTuple):
    file: str
    number: int


class Obstacle(Exception):
    """`cause` completes "the step ...", and `way_out` is a sentence."""

    def __init__(self, cause: str, way_out: str, line: Line | None = None) -> None:
        super().__init__(f"the step {cause}. {way_out}")
        self.line = line


def is_infrastructure(module: str | None) -> bool:
    """torch, NumPy, Python's own modules and our training code. Any other package may hold the user's model."""
    name = module or ""
    return name.partition(".")[0] in _INFRASTRUCTURE or name.startswith(("gradtight.training", "gradtight._torch"))


def running_line() -> Line | None:
    """The innermost line of the user's within the step. There is none in a backward, or in our own code."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "run_phases":
        if not is_infrastructure(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def line_of(error: BaseException) -> Line | None:
    """The innermost line of the user's that it came through."""
    for frame, number in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_infrastructure(frame.f_globals.get("__name__")):
            return Line(frame.f_code.co_filename, number)
    return None


def first_line(function: Any) -> Line | None:
    """Where a function, a method, a partial or a callable object is defined."""
    while isinstance(function, partial):
        function = function.func
    for each in (function, getattr(function, "forward", None), type(function).__call__):
        if code := getattr(inspect.unwrap(each) if inspect.isroutine(each) else None, "__code__", None):
            return Line(code.co_filename, code.co_firstlineno)
    return None
