"""Nodes that recompute their forward and run a backward of their own, as a reentrant checkpoint does.

Their parameters are not in the graph, so `backward(inputs=...)` passes them over without a word. Such a node is
known by what it has to keep: something to call.
"""

import functools
import inspect
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gradtight.training.autograd.steps import every_trained_leaf
from gradtight.training.shards import is_shard

_PLAIN = (type(None), int, float, str, bytes, type, slice, torch.dtype, torch.device)


def is_reentrant(node: Any) -> bool:
    return bool(_callables(vars(node).values()))


def hidden_leaves(node: Any) -> set[Tensor]:
    """The trainable tensors that the node's code can see; all that are being trained, if that cannot be told."""
    leaves: set[Tensor] = set()
    todo, seen = _callables(vars(node).values()), {}
    while todo:
        item = todo.pop()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, Tensor):
            leaves.add(item)
        elif (inside := _contents(item)) is not None:
            todo += inside
        else:
            leaves |= every_trained_leaf()
    if any(is_shard(leaf) for leaf in leaves):  # FSDP2 will swap these for others
        leaves |= every_trained_leaf()
    return {leaf for leaf in leaves if leaf.requires_grad and leaf.is_leaf}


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
