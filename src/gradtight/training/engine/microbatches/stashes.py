"""Tensors without a graph that a loss leaves for later, on a module, in a dict or in a variable.

After a pass over the microbatches such a place holds the last part's tensor. So each part's is noted, and is put there
again when that part's turn comes in a later phase. That is no help where the tensor has no row for each sample, or is
meant for the next batch, so `trials.py` refuses a gradient that depends on one of those.
"""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from types import CellType, FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gradtight._torch.modules import MODULE_FIELDS
from gradtight.training.reach import bound_to, is_from_library, names_in

MOST_HOLDERS = 64  # looked at from a loss and the forward, nearest first: further off lie data sets and frameworks
MOST_ITEMS = 256  # a longer list or dict is data, and not a place to keep a few results in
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
            return list(enumerate(thing))
        return [(key, value) for key, value in thing.items() if type(key) is not str or key not in MODULE_FIELDS]

    def put(self, key: Any, value: Any) -> None:
        if isinstance(self.thing, CellType):
            self.thing.cell_contents = value
        elif isinstance(self.thing, dict) or key < len(self.thing):
            self.thing[key] = value

    def refill(self, items: dict[Any, Any]) -> None:
        if isinstance(self.thing, list):
            self.thing[:] = items.values()
            return
        present = dict(self.items())
        if isinstance(self.thing, dict):
            for key in present.keys() - items.keys():
                del self.thing[key]
        for key, value in items.items():
            if key not in present or present[key] is not value:
                self.put(key, value)


Place = tuple[int, Any]  # a holder's id, and a key


class Stashes:
    """For one batch."""

    def __init__(self, sizes: Sequence[int]) -> None:
        self._sizes = sizes
        self._by_part: dict[Place, tuple[_Holder, list[Any]]] = {}
        self._noted: dict[Place, tuple[_Holder, list[Any]]] = {}
        self._holders: list[_Holder] = []
        self._of_last_part: dict[Place, tuple[_Holder, list[Any]]] = {}
        self._changing: set[Place] = set()  # where the parts of the last pass each left their own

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
                if _plain_tensors(value):
                    values = self._noted.setdefault((id(holder.thing), key), (holder, []))[1]
                    if len(values) == index:
                        values.append(value)
        if index == len(self._sizes) - 1:
            self._sort_noted()

    def _sort_noted(self) -> None:
        self._changing = set()
        for place, (holder, values) in self._noted.items():
            if len(values) < len(self._sizes) or values[0] is values[-1]:
                continue
            if place not in self._by_part:
                self._changing.add(place)
            # Anything else may be a running sum, which must go on from where the last part left it.
            if all(map(_is_per_sample, values, self._sizes)):
                self._by_part[place] = holder, values
            else:
                self._of_last_part[place] = holder, values

    def stale(self) -> dict[str, list[Tensor]]:
        """After a pass: the tensors that its next part would find, and that are some other part's, by their places."""
        places = self._of_last_part | {place: self._noted[place] for place in self._changing}
        found: dict[str, list[Tensor]] = {}
        for (_, key), (holder, values) in places.items():
            # A pool of earlier samples is filled one by one, so parts leave it as the whole batch does.
            if not isinstance(holder.thing, list) and (tensors := _replaced(values[0], values[-1])):
                found.setdefault("a variable" if key is None else repr(key), []).extend(tensors)
        return found


@contextmanager
def preserving_variables(functions: Iterable[Any]) -> Iterator[None]:
    """Undo what the block assigns to the variables, lists, dicts and objects that these functions refer to."""
    before = [(holder, dict(holder.items())) for holder in _holders_near(functions)]
    try:
        yield
    finally:
        for holder, items in before:
            holder.refill(items)


def _holders_near(functions: Iterable[Any]) -> list[_Holder]:
    return list(islice(_holders_behind(list(functions)), MOST_HOLDERS))


def _holders_behind(things: list[Any]) -> Iterator[_Holder]:
    seen = set()
    for thing in things:  # it grows as the walk goes on
        if id(thing) in seen:
            continue
        seen.add(id(thing))
        things += (value for _, value in bound_to(thing))
        for holder in _holders_in(thing):
            yield holder
            things += (value for _, value in holder.items())


def _holders_in(thing: Any) -> Iterator[_Holder]:
    if isinstance(thing, FunctionType):
        yield from map(_Holder, thing.__closure__ or ())
        yield _Holder(thing.__globals__, names_in(thing.__code__))
    elif isinstance(thing, dict | list):
        if len(thing) <= MOST_ITEMS:
            yield _Holder(thing)
    elif type(getattr(thing, "__dict__", None)) is dict and _is_the_programs(thing):
        yield _Holder(vars(thing))


def _is_the_programs(thing: Any) -> bool:
    """A library's objects, such as FSDP2's state, would be broken if only their nearest parts were put back."""
    home = type(thing).__module__
    if isinstance(thing, nn.Module | SimpleNamespace | Namespace):
        return True
    return not isinstance(thing, Tensor) and not is_from_library(home) and not home.startswith("gradtight.training")


def _plain_tensors(value: Any) -> list[Tensor]:
    """The value's tensors, if it is one or a small container of them, and none has a graph."""
    items = [value]
    if type(value) in _CONTAINERS and len(value) <= MOST_ITEMS:
        items = list(value.values() if isinstance(value, dict) else value)
    tensors = [each for each in items if isinstance(each, Tensor)]
    return [] if any(each.requires_grad for each in tensors) else tensors


def _is_per_sample(value: Any, size: int) -> bool:
    shapes = [each.shape for each in _plain_tensors(value)]
    return any(size in shape[:2] or (len(shape) > 1 and size > 0 and shape[0] % size == 0) for shape in shapes)


def _replaced(other: Any, value: Any) -> list[Tensor]:
    """The value's tensors that have other contents in `other`."""
    pairs = zip(_plain_tensors(other), _plain_tensors(value), strict=False)
    return [own for theirs, own in pairs if theirs is not own and not torch.equal(theirs.to(own.device), own)]
