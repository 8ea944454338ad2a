"""Tensors without a graph that one phase leaves for the next, on a module, in a dict or in a variable.

After a pass over the microbatches such a place holds the last part's tensor. So each part's is noted, and is put there
again when that part's turn comes in a later phase.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

MOST_HOLDERS = 64  # looked at from a loss and the forward, nearest first: further off lie data sets and frameworks
MOST_ITEMS = 256  # a longer list or dict is data, and not a place to keep a few results in
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_CONTAINERS = (dict, list, tuple)


class _Holder(NamedTuple):
    """A dict, a list or a closure's cell."""

    thing: Any
    keys: Sequence[Any] | None = None  # None for all

    def items(self) -> Iterable[tuple[Any, Any]]:
        thing = self.thing
        if isinstance(thing, CellType):
            with suppress(ValueError):  # it is empty
                return [(None, thing.cell_contents)]
            return []
        if self.keys is not None:
            return [(key, thing[key]) for key in self.keys if key in thing]
        if isinstance(thing, list):
            return enumerate(thing)
        return [(key, value) for key, value in thing.items() if type(key) is not str or key not in _OF_EVERY_MODULE]

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.thing, CellType):
            self.thing.cell_contents = value
        elif isinstance(self.thing, dict) or key < len(self.thing):
            self.thing[key] = value


class Stashes:
    """For one batch."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._by_part: dict[tuple[int, Any], tuple[_Holder, list[Any]]] = {}
        self._noted: dict[tuple[int, Any], tuple[_Holder, list[Any]]] = {}
        self._holders: list[_Holder] = []

    def put_back(self, index: int) -> None:
        for (_, key), (holder, values) in self._by_part.items():
            holder.put(key, values[index])

    def note(self, index: int, functions: Iterable[Any], networks: Iterable[nn.Module]) -> None:
        """At the end of a part, which ran these."""
        if index == 0:
            on_modules = [_Holder(vars(module)) for network in networks for module in network.modules()]
            self._holders, self._noted = on_modules + _holders_near(functions), {}
        for holder in self._holders:
            for key, value in holder.items():
                if _is_per_sample(value, self._sizes[index]):
                    values = self._noted.setdefault((id(holder.thing), key), (holder, []))[1]
                    if len(values) == index:
                        values.append(value)
        if index == len(self._sizes) - 1:
            for place, (holder, values) in self._noted.items():
                if len(values) == len(self._sizes) and values[0] is not values[-1]:
                    self._by_part[place] = holder, values


def _holders_near(functions: Iterable[Any]) -> list[_Holder]:
    holders: list[_Holder] = []
    things, seen = list(functions), set()
    for thing in things:  # it grows as the walk goes on
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        if isinstance(thing, MethodType):
            things += thing.__self__, thing.__func__
        elif isinstance(thing, partial):
            things += thing.func, *thing.args, *thing.keywords.values()
        for holder in _holders_in(thing):
            holders.append(holder)
            things += (value for _, value in holder.items())
        if len(holders) >= MOST_HOLDERS:
            break
    return holders


def _holders_in(thing: Any) -> Iterator[_Holder]:
    if isinstance(thing, FunctionType):
        yield from map(_Holder, thing.__closure__ or ())
        yield _Holder(thing.__globals__, thing.__code__.co_names)
    elif isinstance(thing, dict | list):
        if len(thing) <= MOST_ITEMS:
            yield _Holder(thing)
    elif not isinstance(thing, Tensor | ModuleType | type) and type(getattr(thing, "__dict__", None)) is dict:
        yield _Holder(vars(thing))


def _is_per_sample(value: Any, size: int) -> bool:
    """Anything else may be a running sum, which must go on from where the last part left it."""
    if isinstance(value, Tensor):
        has_rows = size in value.shape[:2] or (value.dim() > 1 and size > 0 and value.shape[0] % size == 0)
        return has_rows and not value.requires_grad
    if type(value) not in _CONTAINERS or len(value) > MOST_ITEMS:
        return False
    tensors = [each for each in (value.values() if isinstance(value, dict) else value) if isinstance(each, Tensor)]
    return not any(each.requires_grad for each in tensors) and any(_is_per_sample(each, size) for each in tensors)
