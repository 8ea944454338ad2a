"""Nodes that recompute their forward and run a backward of their own, as a reentrant checkpoint does.

Their parameters are not in the graph, so `backward(inputs=...)` passes them over without a word. Such a node is
known by keeping something to call, or by a backward that calls another.
"""

import inspect
import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtight.training.autograd.reach import is_from_library, names_in, tensors_behind

_DEPTH = 3  # of the containers in which a node may keep its modules


def is_reentrant(node: Any) -> bool:
    return _calls_backward(node) or any(map(_is_code, _kept_by(node)))


def hidden_tensors(node: Any) -> set[Tensor]:
    code = [each for each in _kept_by(node) if _is_code(each)]
    if not _calls_backward(node):
        return tensors_behind(code)
    others = [
        each for each in _kept_by(node) if not isinstance(each, Tensor) and not is_from_library(type(each).__module__)
    ]
    return tensors_behind([*code, *others, node._forward_cls.backward])


def frozen_arguments(node: Any, frozen: Iterable[Tensor]) -> list[Tensor]:
    """Those that the node was given, and that its backward will differentiate by whether they are frozen or not."""
    if "grad" not in _names_in_backward(node) or not (frozen := set(frozen)):
        return []
    kept = [each for each in (*_kept_by(node), *node.saved_tensors) if isinstance(each, Tensor)]
    kept += [
        parameter for each in _kept_by(node) if isinstance(each, torch.nn.Module) for parameter in each.parameters()
    ]
    return [each for each in dict.fromkeys(kept) if each in frozen]


@contextmanager
def allowing_inputs() -> Iterator[None]:
    """Such a node refuses a backward with `inputs`, for fear that it might not be run. Our caller sees to that."""
    check = torch.autograd._is_checkpoint_valid
    try:
        torch.autograd._is_checkpoint_valid = lambda: True
        yield
    finally:
        torch.autograd._is_checkpoint_valid = check


def _names_in_backward(node: Any) -> frozenset[str]:
    code = getattr(inspect.unwrap(node._forward_cls.backward), "__code__", None)
    return names_in(code) if code else frozenset()


def _calls_backward(node: Any) -> bool:
    """A backward can build the graph for another only under enable_grad."""
    names = _names_in_backward(node)
    return "backward" in names and not names.isdisjoint(("enable_grad", "set_grad_enabled"))


def _kept_by(node: Any) -> list[Any]:
    items = list(vars(node).values())
    for _ in range(_DEPTH):
        items = [inner for item in items for inner in _opened(item)]
    return items


def _opened(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    return item if isinstance(item, list | tuple | set) else [item]


def _is_code(item: Any) -> bool:
    return isinstance(item, torch.nn.Module) or (callable(item) and not isinstance(item, type | weakref.ref))
