"""Plain Python variables that a run changes: a callback's count, an annealed weight, a replay buffer's list."""

import io
from collections import deque
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gradtight._torch.modules import MODULE_FIELDS, non_persistent_buffers, own_buffers
from gradtight.training.fit.checkpoints.decoding import Saved
from gradtight.training.fit.data.fingerprint import fingerprint
from gradtight.training.fit.state.search import LONGEST_SEARCHED, Search, variables_of

_NUMBERS = (int, float, np.number)
_CONTAINERS = (list, deque, dict, set)
_KEYS = (str, int, float, tuple)
# A safetensors file cannot name many more.
_MOST_TENSORS = 200_000
# A container that is nested deeper is not plain data, or holds itself.
_DEEPEST = 6
# Before the name of a buffer that is not in its module's state dict.
_BUFFER = "buffers."


def bears_on_training(path: str) -> bool:
    return not path.startswith(("callbacks.", "modules.callbacks.", "loader"))


class Variables:
    """A holder's variables are saved together or not at all, as a flag may stand for an object that was made with it.

    `changed` has the paths of those that have ever changed.
    """

    def __init__(self, search: Search, changed: set[str]) -> None:
        self._changed = changed
        self._first = {path: {k: _mark(v) for k, v in _read(each).items()} for path, each in search.holders.items()}

    def collect(self, search: Search) -> tuple[dict[str, dict[Any, Any]], list[str]]:
        """The values to save, and the paths of what training depends on but cannot be saved."""
        found, lost = {}, []
        for path in filter(self._first.__contains__, search.holders):
            values = self._changed_values(path, search)
            opaque = [name for name, value in values.items() if not _can_save(value, path)]
            if values and not opaque:
                found[path] = values
                self._changed.update(f"{path}:{name}" for name in values)
            elif bears_on_training(path):
                # Anything else, such as a distribution or a dict of them, is a cache that the program fills again.
                lost += [f"{path}.{name}" for name in opaque if issubclass(type(values[name]), list | deque | Iterator)]
        return found, lost

    def restore(self, search: Search, saved: Saved) -> None:
        for path in filter(search.holders.__contains__, saved.tree):
            holder = search.holders[path]
            now = _read(holder)
            # A queue's items are replaced, and may be rows of the data, so they must not be written into.
            containers = {name: each for name, each in now.items() if issubclass(type(each), list | dict | set)}
            for name, value in saved[path].decode(containers, in_place=True).items():
                if isinstance(queue := now.get(name), deque) and isinstance(value, deque):
                    queue.clear()
                    queue.extend(value)
                else:
                    _write(holder, name, value)
                self._changed.add(f"{path}:{name}")

    def _changed_values(self, path: str, search: Search) -> dict[Any, Any]:
        holder, first = search.holders[path], self._first[path]
        now = _read(holder)
        if isinstance(holder, list | dict) and now.keys() != first.keys():
            return {}  # Its own holder has it as one variable.
        values = {}
        for name, value in now.items():
            if issubclass(type(value), Iterator):  # Nothing shows how far one has come.
                has_changed = "next" in search.read and bears_on_training(path) and _may_go_on(value)
            else:
                has_changed = f"{path}:{name}" in self._changed or _mark(value) != first.get(name)
            if has_changed and not _is_left_out(value, name, path, search):
                values[name] = value
        return values


def _is_left_out(value: Any, name: Any, path: str, search: Search) -> bool:
    """What is saved under another name, a log that nothing reads, a dataset's cache, and one step's activations."""
    if not issubclass(type(value), (*_CONTAINERS, Iterator)):
        return False
    is_log = name in search.appended and name not in search.read
    if id(value) in search.known or is_log or path.startswith("loader"):
        return True
    return any(issubclass(type(leaf), Tensor) and leaf.requires_grad for leaf in _leaves(value, _DEEPEST))


def _may_go_on(iterator: Any) -> bool:
    return not isinstance(iterator, io.IOBase) and getattr(iterator, "gi_frame", True) is not None


def _read(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, dict):
        return {key: value for key, value in holder.items() if isinstance(key, _KEYS)}
    if isinstance(holder, list):
        return dict(enumerate(holder))
    if isinstance(holder, FunctionType):
        return variables_of(holder)
    if not isinstance(holder, nn.Module):
        return dict(vars(holder))
    buffers = {_BUFFER + name: own_buffers(holder).get(name) for name in non_persistent_buffers(holder)}
    return buffers | {name: value for name, value in vars(holder).items() if name not in MODULE_FIELDS}


def _write(holder: Any, name: Any, value: Any) -> None:
    if isinstance(holder, FunctionType):
        cells = dict(zip(holder.__code__.co_freevars, holder.__closure__ or (), strict=True))
        if name in cells:
            cells[name].cell_contents = value
        elif name in holder.__globals__:
            holder.__globals__[name] = value
    elif isinstance(holder, dict | list):
        if isinstance(holder, dict) or name < len(holder):
            holder[name] = value
    elif isinstance(holder, type):
        setattr(holder, name, value)
    elif name.startswith(_BUFFER):
        holder.register_buffer(name.removeprefix(_BUFFER), value, persistent=False)
    else:
        vars(holder)[name] = value


def _mark(value: Any) -> Any:
    """The search finds a change within a tensor, an array, or a short list or dict, so this need not."""
    kind = type(value)
    if issubclass(kind, _NUMBERS):
        return value if value == value else "nan"
    if issubclass(kind, list | dict) and len(value) <= LONGEST_SEARCHED:
        return "length", len(value)
    if issubclass(kind, _CONTAINERS):
        return fingerprint(value if issubclass(kind, list | dict) else list(value))
    if kind is np.ndarray:
        return value.shape
    return None if value is None else kind


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    kind = type(value)
    if depth and issubclass(kind, dict) and all(isinstance(key, _KEYS) for key in value):
        yield from _leaves(list(value.values()), depth)
    elif depth and issubclass(kind, list | deque | set | tuple):
        for item in value:
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _can_save(value: Any, path: str) -> bool:
    leaves = list(_leaves(value, _DEEPEST))
    tables = sum(map(_is_table, leaves))
    plain = sum(leaf is None or issubclass(type(leaf), (*_NUMBERS, str, bytes, PurePath)) for leaf in leaves)
    if tables > _MOST_TENSORS or tables + plain < len(leaves):
        return False
    # A callback's other containers are about this process: the files that it has open, what it has set up once.
    holds_figures = tables > 0 or any(isinstance(leaf, float) for leaf in leaves)
    return holds_figures or bears_on_training(path) or value is None or isinstance(value, _NUMBERS)


def _is_table(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return type(value) is Tensor and value.layout == torch.strided and not (value.is_nested or value.is_meta)
