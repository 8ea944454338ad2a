"""The networks, tensors and generators that the user's functions can get at, each by the names that lead to it.

Those names are the same when the program is run again, and need no step to be taken first.
"""

import sys
from argparse import Namespace
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradtight.training.engine.callbacks import Callback
from gradtight.training.reach import LIBRARY_FOLDERS, bound_to, free_variables, names_in
from gradtight.training.rng import GENERATOR_TYPES

_STATE = (nn.Module, Tensor, Optimizer, LRScheduler, *GENERATOR_TYPES)
# A longer list or dict is data, and the search ends after so many objects.
_LONGEST = 256
_MOST = 100_000


def reachable(roots: Mapping[str, Any], known: Iterable[Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The things with state, nearest first; and the user's functions, containers and objects on the way to them.

    The search does not go into what is `known`, and goes through a module that holds any of it.
    """
    holders = {}
    seen = {id(each): each for each in known}
    saved = set(seen)
    found, pending, most = {}, deque(roots.items()), len(seen) + _MOST
    while pending and len(seen) < most:
        path, thing = pending.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        kind = type(thing)  # isinstance would wake proxies.
        if _has_state(kind) and not _holds_any(thing, saved):
            found[path] = thing
            if issubclass(kind, nn.Module):
                seen |= {id(each): each for each in (*thing.modules(), *thing.parameters(), *thing.buffers())}
        else:
            pending.extend((f"{path}.{name}", inner) for name, inner in _inside(thing))
            if _holds_variables(thing):
                holders[path] = thing
    return found, holders


def variables_of(function: FunctionType) -> dict[str, Any]:
    """The values of its free variables and, unless it is a library's, of the globals that it uses."""
    values = {}
    if _is_the_users_function(function):
        values = {
            name: function.__globals__[name] for name in names_in(function.__code__) if name in function.__globals__
        }
    return values | dict(free_variables(function))


def _has_state(kind: type) -> bool:
    # OwnState a loader for its state may start its workers.
    is_stateful = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not hasattr(kind, "__iter__")
    return issubclass(kind, _STATE) or (is_stateful and not issubclass(kind, Callback))


def _holds_any(thing: Any, saved: set[int]) -> bool:
    """Then its state would repeat what is saved already, as a wrapper's or a trainer's does."""
    if issubclass(type(thing), nn.Module):
        return any(id(inner) in saved for inner in thing.modules())
    if issubclass(type(thing), _STATE):
        return False
    parts = getattr(thing, "__dict__", {}).values()
    return any(id(part) in saved for part in parts if issubclass(type(part), _STATE))


def _holds_variables(thing: Any) -> bool:
    kind = type(thing)
    if kind is FunctionType:
        return _is_the_users_function(thing)
    if issubclass(kind, dict | list):
        return len(thing) <= _LONGEST
    is_saved = hasattr(kind, "state_dict") and not issubclass(kind, nn.Module)
    return _is_record(kind) and hasattr(thing, "__dict__") and not (issubclass(kind, type) or is_saved)


def _is_record(kind: type) -> bool:
    return issubclass(kind, SimpleNamespace | Namespace) or is_the_users(kind)


def _inside(thing: Any) -> Iterable[tuple[Any, Any]]:
    kind = type(thing)
    if issubclass(kind, dict | list | tuple):
        items = thing.items() if issubclass(kind, dict) else enumerate(thing)
        return [pair for pair in items if isinstance(pair[0], str | int)] if len(thing) <= _LONGEST else []
    if kind is FunctionType:
        return _variables(thing)
    if bound := bound_to(thing):
        return bound
    if kind is ModuleType:
        return []
    if issubclass(kind, type):
        return [pair for each in thing.__mro__ if is_the_users(each) for pair in vars(each).items()]
    if kind in (staticmethod, classmethod):
        return [("function", thing.__func__)]
    if _is_record(kind) or issubclass(kind, nn.Module):
        return [*getattr(thing, "__dict__", {}).items(), ("class", kind)]
    return []


def _variables(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    yield from bound_to(function)
    for name, value in variables_of(function).items():
        yield name, value
        if type(value) is ModuleType and _is_the_users_file(value):
            yield from ((f"{name}.{inner}", vars(value).get(inner)) for inner in names_in(function.__code__))


def _is_the_users_function(function: FunctionType) -> bool:
    is_ours = str(function.__module__).startswith("gradtight.")
    return not (is_ours or function.__code__.co_filename.startswith(LIBRARY_FOLDERS))


def is_the_users(kind: type) -> bool:
    name = kind.__module__
    return name not in sys.modules or name == "__main__" or _is_the_users_file(sys.modules[name])


def _is_the_users_file(module: ModuleType) -> bool:
    file = vars(module).get("__file__")
    return bool(file) and not str(file).startswith(LIBRARY_FOLDERS) and module.__name__.partition(".")[0] != "gradtight"
