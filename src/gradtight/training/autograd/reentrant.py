"""Nodes that recompute their forward and run a backward of their own, as a reentrant checkpoint does.

Their parameters are not in the graph, so `backward(inputs=...)` passes them over without a word. Such a node is
known by what it has to keep: something to call.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradtight.training.autograd.steps import every_trained_leaf
from gradtight.training.shards import is_shard

_PLAIN = (type(None), int, float, str, bytes, type, slice, torch.dtype, torch.device)


def is_reentrant(node: Any) -> bool:
    return bool(_callables(vars(node).values()))


def hidden_tensors(node: Any) -> set[Tensor]:
    return tensors_behind(_callables(vars(node).values()))


@contextmanager
def allowing_inputs() -> Iterator[None]:
    """Such a node refuses a backward with `inputs`, for fear that it might not be run. Our caller sees to that."""
    check = torch.autograd._is_checkpoint_valid
    torch.autograd._is_checkpoint_valid = lambda: True
    try:
        yield
    finally:
        torch.autograd._is_checkpoint_valid = check


def tensors_behind(functions: list[Any]) -> set[Tensor]:
    """The tensors with gradient that this code can see; all that are being trained, if that cannot be told."""
    found: set[Tensor] = set()
    todo, seen = list(functions), {}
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
            found |= every_trained_leaf()
    if any(is_shard(each) for each in found):  # FSDP2 will swap these for others
        found |= every_trained_leaf()
    return {each for each in found if each.requires_grad}


def _callables(values: Iterable[Any]) -> list[Any]:
    flat = [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]
    return [item for item in flat if callable(item) and not isinstance(item, type | weakref.ref)]


def _contents(item: Any) -> Iterable[Any] | None:
    """What code that holds the item can reach through it, or None if that is unknown."""
    if isinstance(item, nn.Module):
        return item.parameters()
    if isinstance(item, _PLAIN) or inspect.ismodule(item) or inspect.isbuiltin(item):
        return ()
    if isinstance(item, list | tuple | set):
        return item
    if isinstance(item, dict):
        return item.values()
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.ismethod(item):
        return (item.__self__,)
    if inspect.isfunction(item):
        variables = inspect.getclosurevars(item)
        return variables.nonlocals, variables.globals, item.__defaults__, item.__kwdefaults__
    return None
