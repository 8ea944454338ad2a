"""Nodes that recompute their forward and run a backward of their own, as a reentrant checkpoint does.

Their parameters are not in the graph, so `backward(inputs=...)` passes them over without a word. Such a node is
known by keeping something to call, or by a backward that calls another.
"""

import weakref
from collections.abc import Iterable, Mapping
from types import CodeType
from typing import Any

from torch import Tensor, nn

from gradtight._torch.nodes import Node, backward_code, function_of
from gradtight.training.autograd.reach import tensors_behind
from gradtight.training.reach import is_from_library, names_in

_DEPTH = 3  # of the containers in which a node may keep its modules


def is_reentrant(node: Node) -> bool:
    return _calls_backward(node) or any(map(_is_code, _kept_by(node)))


def hidden_tensors(node: Node) -> set[Tensor]:
    """The tensors with gradient that the node's second forward may use."""
    code = [each for each in _kept_by(node) if _is_code(each)]
    if not _calls_backward(node):
        return tensors_behind(code)
    others = [
        each for each in _kept_by(node) if not isinstance(each, Tensor) and not is_from_library(type(each).__module__)
    ]
    return tensors_behind([*code, *others, function_of(node).backward])


def frozen_arguments(node: Node, frozen: Iterable[Tensor]) -> list[Tensor]:
    """Those that the node was given, and that its backward will differentiate by whether they are frozen or not."""
    if "grad" not in _names_in_backward(node) or not (frozen := set(frozen)):
        return []
    kept = [each for each in (*_kept_by(node), *node.saved_tensors) if isinstance(each, Tensor)]
    kept += [parameter for each in _kept_by(node) if isinstance(each, nn.Module) for parameter in each.parameters()]
    return [each for each in dict.fromkeys(kept) if each in frozen]


def _names_in_backward(node: Node) -> tuple[str, ...]:
    code = backward_code(function_of(node))
    return names_in(code) if isinstance(code, CodeType) else ()


def _calls_backward(node: Node) -> bool:
    """A backward can build the graph for another only under enable_grad."""
    names = _names_in_backward(node)
    return "backward" in names and ("enable_grad" in names or "set_grad_enabled" in names)


def _kept_by(node: Node) -> list[Any]:
    items = list(vars(node).values())
    for _ in range(_DEPTH):
        items = [inner for item in items for inner in _opened(item)]
    return items


def _opened(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return item.values()
    return item if isinstance(item, list | tuple | set) else [item]


def _is_code(item: Any) -> bool:
    return isinstance(item, nn.Module) or (callable(item) and not isinstance(item, type | weakref.ref))
