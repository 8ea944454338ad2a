"""Declaring private torch names, so that one which a new torch has moved is reported in one sentence.

`alias`, `getter` and `require` look a name up once, on import, and cost nothing afterwards. A missing one does not
fail the import: `check_torch` reports it before training or watching begins. A name that only a rare feature needs
is declared with `rare=True`, or used inside a `@guarded` function, and stops only that feature.
"""

import sys
from collections.abc import Callable
from functools import wraps
from operator import attrgetter
from typing import Any, NoReturn, ParamSpec, TypeVar

import torch

from gradtight.errors import GradtightError

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_TESTED_UP_TO = "2.13"
_ABSENT = object()
_missing: list[str] = []


def check_torch() -> None:
    """Raise if torch lacks a name that has been declared, rare ones aside."""
    if _missing:
        raise moved(_missing[0])


def alias(path: str, *, rare: bool = False) -> Any:
    """The function or class at a path such as `torch._C._storage_id`. In its absence, one that raises when called."""
    found = _look_up(path, rare)
    return _stand_in(path) if found is _ABSENT else found


def getter(path: str, *, rare: bool = False) -> Callable[[Any], Any]:
    """A function that reads an instance's attribute, such as `torch.Tensor._version`.

    For an attribute that `__init__` sets, the path makes an instance: `torch.nn.Module()._buffers`.
    """
    return _stand_in(path) if _look_up(path, rare) is _ABSENT else attrgetter(path.rpartition(".")[2])


def require(*paths: str) -> bool:
    """Declare names that the code beside this call spells out itself. Gives whether torch has them all."""
    return all(_look_up(path, rare=False) is not _ABSENT for path in paths)


def guarded(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a function that uses private attributes of objects which only the program can make, such as DDP's."""

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except AttributeError as error:
            if not (error.name or "").startswith("_"):
                raise
            raise moved(f"{getattr(error.obj, '__name__', type(error.obj).__name__)}.{error.name}") from error

    return call


def moved(name: str) -> GradtightError:
    return GradtightError(
        f"torch {torch.__version__} no longer has {name}, which gradtight relies on: "
        f"upgrade gradtight, or install torch {_TESTED_UP_TO}."
    )


def _look_up(path: str, rare: bool) -> Any:
    """It imports nothing: torch loads most of its modules itself, and the caller imports any other."""
    found: Any = torch
    parts = path.split(".")
    for end, part in enumerate(parts[1:], start=2):
        # A package may delete the name of a module that it has loaded, as `torch.optim` does.
        found = sys.modules.get(".".join(parts[:end])) or getattr(found, part.removesuffix("()"), _ABSENT)
        if found is _ABSENT:
            if not rare:
                _missing.append(path.replace("()", ""))
            break
        if part.endswith("()"):
            found = found()
    return found


def _stand_in(path: str) -> type:
    """A class, so that it is harmless in `isinstance` until the check has run."""

    class Moved:
        def __new__(cls, *_: object, **__: object) -> NoReturn:
            raise moved(path.replace("()", ""))

    return Moved
