"""Plain Python variables that a run changes: a callback's count, an annealed weight, an image pool's list."""

from collections import deque
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradtight._torch.modules import MODULE_FIELDS, non_persistent_buffers
from gradtight.errors import GradtightError
from gradtight.training.fit.checkpoints.encoding import Encoder
from gradtight.training.fit.state.search import is_the_users, variables_of

_NUMBERS = (int, float, np.number)


class Variables:
    """Those of `holders`, which are functions, dicts, lists and objects by path.

    A holder's variables are saved together or not at all, since a count may belong to a list beside it.
    A list that grows is state only in an object that a loss uses. Anywhere else it is taken for a log.
    """

    def __init__(self, holders: Mapping[str, Any], moved: set[str]) -> None:
        self._moved = moved
        self._first = {path: {k: _mark(v) for k, v in _read(holder).items()} for path, holder in holders.items()}

    def changed(self, holders: Mapping[str, Any], trains: Callable[[str], bool]) -> dict[str, dict[Any, Any]]:
        found = {}
        for path in [path for path in holders if path in self._first]:
            holder, first = holders[path], self._first[path]
            values = {
                name: value
                for name, value in _read(holder).items()
                if f"{path}:{name}" in self._moved or _mark(value) != first.get(name)
            }
            is_pool = trains(path) and is_the_users(type(holder))
            is_log = isinstance(holder, list | dict) and values.keys() - first.keys()
            if values and not is_log and all(_can_save(value, is_pool=is_pool) for value in values.values()):
                found[path] = values
                self._moved.update(f"{path}:{name}" for name in values)
        return found

    def restore(self, holders: Mapping[str, Any], saved: Mapping[str, Mapping[Any, Any]]) -> None:
        for path in [path for path in saved if path in holders]:
            for name, value in saved[path].items():
                _write(holders[path], name, value)
                self._moved.add(f"{path}:{name}")


def _read(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, list):
        return dict(enumerate(holder))
    if isinstance(holder, FunctionType):
        return variables_of(holder)
    values = {name: value for name, value in vars(type(holder)).items() if isinstance(value, _NUMBERS)}
    values.update(vars(holder))
    if not isinstance(holder, nn.Module):
        return values
    # Numbers beside a buffer that is not saved describe a cache, which the module will build anew.
    if non_persistent_buffers(holder):
        return {}
    return {name: value for name, value in values.items() if name not in MODULE_FIELDS}


def _write(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, FunctionType):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        if name in cells:
            cells[name].cell_contents = value
        elif name in holder.__globals__:
            holder.__globals__[name] = value
    elif isinstance(holder, dict) or (isinstance(holder, list) and name < len(holder)):
        holder[name] = value
    elif isinstance(current := getattr(holder, str(name), None), list | deque) and isinstance(value, list | deque):
        current.clear()
        current.extend(value)
    elif not isinstance(holder, list):
        vars(holder)[name] = value


def _mark(value: Any) -> Any:
    if issubclass(type(value), _NUMBERS):
        return value if value == value else "nan"
    if issubclass(type(value), list | deque | dict | set):
        return ("length", len(value))
    return None if value is None else type(value)


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _can_save(value: Any, *, is_pool: bool) -> bool:
    if not (is_pool and isinstance(value, list | deque)):
        return value is None or _is_dense(value) or isinstance(value, _NUMBERS)
    try:
        Encoder().encode(value, "")
    except GradtightError:
        return False
    return True
