"""The tensors that a piece of code can get at, erring on the side of too many.

A reentrant node ran its forward without a graph, so nothing records which weights it used. Running it to find out
would move batch norm's statistics. Whatever cannot be followed here therefore stands for all that is being trained.
"""

import functools
import inspect
import sys
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradtight._torch.modules import FORWARD_FIELDS, MODULE_FIELDS
from gradtight.training.autograd.steps import every_trained_leaf
from gradtight.training.dtensors import is_shard
from gradtight.training.reach import bound_to, free_variables, is_from_library, names_in

_PLAIN = (type(None), int, float, str, bytes, slice, range, torch.dtype, torch.device)
_LOOKS_UP_NAMES = {"globals", "eval", "exec", "vars", "__import__", "import_module"}
_IDLE_FIELDS = MODULE_FIELDS - FORWARD_FIELDS


def tensors_behind(roots: Iterable[Any]) -> set[Tensor]:
    """The tensors with gradient that these functions, modules and containers lead to."""
    found: set[Tensor] = set()
    todo, seen, is_opaque = list(roots), {}, False
    while todo:
        item = todo.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            found.add(item)
        elif (inside := _contents(item)) is not None:
            todo += inside
        else:
            is_opaque = True
    if is_opaque or any(map(is_shard, found)):  # FSDP2 will swap shards for other tensors
        found |= every_trained_leaf()
    return {each for each in found if each.requires_grad}


def _contents(item: Any) -> Iterable[Any] | None:
    """What code that holds the item can reach through it, or None if that is unknown."""
    if isinstance(item, _PLAIN) or inspect.isbuiltin(item):
        return ()
    if isinstance(item, nn.Module):
        fields = [value for name, value in vars(item).items() if name not in _IDLE_FIELDS]
        return [type(item), *filter(_is_open, fields)]
    if isinstance(item, list | tuple | set | frozenset | deque):
        return item
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, functools.partial | MethodType):
        return [value for _, value in bound_to(item)]
    if isinstance(item, FunctionType):
        return _named_by(item)
    if isinstance(item, type):
        return _members(item)
    return _attributes(item)


def _attributes(item: Any) -> Iterable[Any] | None:
    """The same for a Python module, or an object of any other class."""
    if isinstance(item, ModuleType):
        return () if is_from_library(item.__name__) else None
    if _is_open(item):
        return type(item), vars(item)
    if not is_from_library(type(item).__module__) or isinstance(item, weakref.ref):
        return None
    if hasattr(item, "__dict__"):  # a library's hook or wrapper, which holds what it was handed
        return list(filter(_is_open, vars(item).values()))
    return None if callable(item) else ()


def _is_open(item: Any) -> bool:
    """False for a library's own objects, such as a logger or a process group, and for those without attributes."""
    if isinstance(item, Tensor | nn.Module | list | tuple | Mapping | FunctionType | MethodType | functools.partial):
        return True
    kind = type(item)
    return hasattr(item, "__dict__") and (kind.__name__.endswith("Namespace") or not is_from_library(kind.__module__))


def _members(kind: type) -> list[Any]:
    own = [each for each in kind.__mro__ if not is_from_library(each.__module__)]
    members = [value for each in own for name, value in vars(each).items() if name != "__init__"]
    unwrapped = [
        getattr(each, "__func__", None) or getattr(each, "fget", each)
        for each in members
        if not isinstance(each, nn.Module)
    ]
    return [each for each in (*members, *unwrapped) if _is_open(each)]


def _named_by(function: FunctionType) -> list[Any] | None:
    held = [vars(function), *(value for _, value in (*bound_to(function), *free_variables(function)))]
    if is_from_library(function.__globals__.get("__name__")):
        return held
    names = names_in(function.__code__)
    if not _LOOKS_UP_NAMES.isdisjoint(names):
        return None
    scopes, seen = [function.__globals__], set()
    while scopes:
        scope = scopes.pop()
        for value in (scope.get(name, sys.modules.get(name)) for name in names):  # it may import one itself
            if not isinstance(value, ModuleType):
                held.append(value)
            elif value not in seen and not is_from_library(value.__name__):  # `models.body(x)`
                seen.add(value)
                scopes.append(vars(value))
    return held
