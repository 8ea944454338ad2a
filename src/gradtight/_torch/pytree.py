"""The tensors inside batches and outputs, however they are nested.

torch's pytree leaves out dataclasses and other objects that users have not registered with it.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from itertools import islice
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.distributions import Distribution

_SCALARS = frozenset({int, float, bool, str, type(None)})
# A longer list that starts with a number is data, as in `torch.tensor([...])`, and is not searched.
_LONGEST_MIXED_LIST = 16


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool], *within: int) -> Any:
    """A copy of the pytree with `function` applied to its leaves. Whatever is no container is kept as it is."""
    if is_leaf(tree):
        return function(tree)
    if id(tree) in within:  # it refers back to itself
        return tree

    def mapped(item: Any) -> Any:
        return map_leaves(function, item, is_leaf, *within, id(tree))

    if isinstance(tree, list | tuple):
        return type(tree)(*map(mapped, tree)) if hasattr(tree, "_fields") else type(tree)(list(map(mapped, tree)))
    if isinstance(tree, MutableMapping):
        mapping = copy.copy(tree)
        for key, item in tree.items():
            mapping[key] = mapped(item)
        return mapping
    if dataclasses.is_dataclass(type(tree)):
        names = [field.name for field in dataclasses.fields(tree)]
    elif isinstance(tree, SimpleNamespace | Distribution) or _holds_outputs(tree):
        names = list(vars(tree))
    else:
        return tree
    record = copy.copy(tree)
    for name in names:
        object.__setattr__(record, name, mapped(getattr(tree, name)))  # it may be frozen
    return record


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    return function(tree) if isinstance(tree, Tensor) else map_leaves(function, tree, _is_tensor)


def copy_containers(tree: Any) -> Any:
    """New containers round the same tensors."""
    return map_tensors(lambda tensor: tensor, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    if isinstance(tree, Tensor):
        return [tree]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, tree)
    return found


def tensors_near_top(tree: Any, depth: int, most: int | None = None) -> list[Tensor]:
    """A bounded search of a watched program's arguments, which copies nothing and opens no ordinary object.

    It goes `depth` containers deep, and looks at the first `most` items of each.
    """
    if isinstance(tree, Tensor):
        return [tree]
    found: list[Tensor] = []
    if depth:
        for item in islice(_items(tree), most):
            if isinstance(item, Tensor):
                found.append(item)
            elif type(item) not in _SCALARS:
                found += tensors_near_top(item, depth - 1, most)
    return found


def _items(tree: Any) -> Iterable[Any]:
    if isinstance(tree, list | tuple):
        return () if len(tree) > _LONGEST_MIXED_LIST and type(tree[0]) in (int, float, bool) else tree
    if isinstance(tree, Mapping):
        return tree.values()
    if dataclasses.is_dataclass(tree):
        return [getattr(tree, field.name, None) for field in dataclasses.fields(tree)]
    return ()


def _holds_outputs(item: object) -> bool:
    """An ordinary class that is used as a record of a forward, rather than a module or a helper."""
    values = () if callable(item) else getattr(item, "__dict__", {}).values()
    return any(type(value) is Tensor and value.requires_grad for value in values)


def _is_tensor(item: object) -> bool:
    return isinstance(item, Tensor)
