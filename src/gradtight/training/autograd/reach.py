"""The tensors that a piece of code can get at, erring on the side of too many.

A reentrant node ran its forward without a graph, so nothing records which weights it used. Running it to find out
would move batch norm's statistics. Whatever cannot be followed here therefore stands for all that is being trained.
"""

import functools
import inspect
import sys
import sysconfig
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from gradtight.training.autograd.steps import every_trained_leaf
from gradtight.training.distributed.dtensors import is_shard

_PLAIN = (type(None), int, float, str, bytes, slice, range, torch.dtype, torch.device)
_LOOKS_UP_NAMES = {"globals", "eval", "exec", "vars", "__import__", "import_module"}
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_MODULE_FIELDS = set(vars(nn.Module())) - {"_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks"}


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


@functools.cache
def is_from_library(module_name: str | None) -> bool:
    """An installed library's code cannot name the program's networks: it has only what it was handed."""
    module = sys.modules.get(module_name or "")
    if module is None or module_name == "__main__":
        return False
    if (path := getattr(module, "__file__", None)) is None:
        return module_name in sys.builtin_module_names or str(module_name).startswith("torch.")
    return bool(path.startswith(_LIBRARY_FOLDERS) or "site-packages" in path)


@functools.lru_cache(4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals and attributes that it names, in its comprehensions and inner functions too."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _contents(item: Any) -> Iterable[Any] | None:
    """What code that holds the item can reach through it, or None if that is unknown."""
    if isinstance(item, _PLAIN) or inspect.isbuiltin(item):
        return ()
    if isinstance(item, nn.Module):
        return [
            type(item),
            *(value for name, value in vars(item).items() if name not in _MODULE_FIELDS and _is_open(value)),
        ]
    if isinstance(item, list | tuple | set | frozenset | deque):
        return item
    if isinstance(item, Mapping):
        return item.values()
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.ismethod(item):
        return item.__self__, item.__func__
    if isinstance(item, FunctionType):
        return _named_by(item)
    if isinstance(item, type):
        return _members(item)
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
    if isinstance(item, Tensor | nn.Module | list | tuple | Mapping | FunctionType | functools.partial):
        return True
    kind = type(item)
    is_namespace = kind.__name__.endswith("Namespace")
    return inspect.ismethod(item) or (
        hasattr(item, "__dict__") and (is_namespace or not is_from_library(kind.__module__))
    )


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
    held = [function.__defaults__, function.__kwdefaults__, vars(function)]
    for cell in function.__closure__ or ():
        try:
            held.append(cell.cell_contents)
        except ValueError:  # a variable that has been deleted, or not yet set
            continue
    if is_from_library(function.__globals__.get("__name__")):
        return held
    names = names_in(function.__code__)
    if not names.isdisjoint(_LOOKS_UP_NAMES):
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
