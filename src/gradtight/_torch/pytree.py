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


def map_nest(function: Callable[[Any], Any], nest: Any, is_leaf: Callable[[Any], bool], *within: int) -> Any:
    """A copy of the nest with `function` applied to its leaves. Whatever is no container is kept as it is."""
    if is_leaf(nest):
        return function(nest)
    if id(nest) in within:  # it refers back to itself
        return nest

    def mapped(item: Any) -> Any:
        return map_nest(function, item, is_leaf, *within, id(nest))

    if isinstance(nest, list | tuple):
        return type(nest)(*map(mapped, nest)) if hasattr(nest, "_fields") else type(nest)(list(map(mapped, nest)))
    if isinstance(nest, MutableMapping):
        mapping = copy.copy(nest)
        for key, item in nest.items():
            mapping[key] = mapped(item)
        return mapping
    if dataclasses.is_dataclass(type(nest)):
        names = [field.name for field in dataclasses.fields(nest)]
    elif isinstance(nest, SimpleNamespace | Distribution) or _holds_outputs(nest):
        names = list(vars(nest))
    else:
        return nest
    record = copy.copy(nest)
    for name in names:
        object.__setattr__(record, name, mapped(getattr(nest, name)))  # it may be frozen
    return record


def map_tensors(function: Callable[[Tensor], Any], nest: Any) -> Any:
    return map_nest(function, nest, _is_tensor)


def copy_nest(nest: Any) -> Any:
    """New containers round the same tensors."""
    return map_tensors(lambda tensor: tensor, nest)


def tensors_in(nest: Any) -> list[Tensor]:
    if isinstance(nest, Tensor):
        return [nest]
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, nest)
    return found


def tensors_near_top(nest: Any, depth: int, most: int | None = None) -> list[Tensor]:
    """A bounded search of a watched program's arguments, which copies nothing and opens no ordinary object.

    It goes `depth` containers deep, and looks at the first `most` items of each.
    """
    if isinstance(nest, Tensor):
        return [nest]
    found: list[Tensor] = []
    if depth:
        for item in islice(_items(nest), most):
            if type(item) not in _SCALARS:
                found += tensors_near_top(item, depth - 1, most)
    return found


def _items(nest: Any) -> Iterable[Any]:
    if isinstance(nest, list | tuple):
        return () if len(nest) > _LONGEST_MIXED_LIST and type(nest[0]) in (int, float, bool) else nest
    if isinstance(nest, Mapping):
        return nest.values()
    if dataclasses.is_dataclass(nest):
        return [getattr(nest, field.name, None) for field in dataclasses.fields(nest)]
    return ()


def _holds_outputs(item: object) -> bool:
    """An ordinary class that is used as a record of a forward, rather than a module or a helper."""
    values = () if callable(item) else getattr(item, "__dict__", {}).values()
    return any(type(value) is Tensor and value.requires_grad for value in values)


def _is_tensor(item: object) -> bool:
    return isinstance(item, Tensor)
