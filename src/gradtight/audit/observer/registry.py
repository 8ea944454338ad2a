"""The optimizers and parameters that a program has, held weakly, each with its record and its name."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.checkpoint import CheckpointFunction

from gradtight._torch.nodes import backward_code
from gradtight.audit.events import Event, Gone, Opt, Param, Params
from gradtight.audit.observer.origins import Origins
from gradtight.probe.names import Names
from gradtight.probe.sites import Site
from gradtight.probe.steps import inner_optimizers
from gradtight.probe.values import looks_designed

# A set of parameters is an integer while a graph is walked. The lowest bits stand for other leaves.
INPUT, HIDDEN = 1, 2


@dataclass(eq=False, slots=True)
class Slot:
    """One parameter, and what was last known of its gradient."""

    tensor: Callable[[], Any]
    param: Param
    bit: int
    opaque: bool
    """Its gradient can change without passing through `Parameter.grad`."""
    state: tuple[int, int] | None = None
    """The gradient's id and version; None if it holds nothing."""
    mark: tuple[float, float] | None = None
    """The gradient's extremes before the program could change it."""
    read: bool = False
    assigned: bool = False
    writer: Site | None = None
    """The backward that wrote the tensor which is in `.grad`."""
    fetches: int = 0
    """How often the program has fetched it since, other than to test or clear it."""
    always_read: bool = False
    weight: float | None = None
    stepped: bool = False


@dataclass(eq=False)
class Owner:
    """One optimizer that does its own stepping; a wrapper has no record."""

    optimizer: Callable[[], Any]
    opt: Opt
    slots: list[Slot] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    mask: int = 0
    ruined: bool = False
    last_pass: int = 0
    """How many backward passes there had been at its last step."""

    @property
    def steps(self) -> int:
        return self.opt.steps


def params_of(slots: Iterable[Slot]) -> Params:
    return frozenset([slot.param for slot in slots])


def _nothing() -> None: ...


class Registry:
    def __init__(self, origins: Origins, emit: Callable[[Event], object]) -> None:
        self.slots: dict[int, Slot] = {}
        self.owners: dict[int, Owner] = {}
        self.early: list[Names] = []
        """What was in sight when each of the first optimizers was made."""
        self.on_new: Callable[[Slot], object] = lambda slot: None
        self.reentrant: set[object] = {backward_code(CheckpointFunction)}
        """The code of the autograd Functions whose backward has been seen to run another."""
        self._numbers = count(1)
        self._origins = origins
        self._emit = emit
        self._by_bit: dict[int, Slot] = {}
        self._free_bits: list[int] = []
        self._unnamed: list[Slot | Owner] = []
        self._expected: list[tuple[weakref.ref[Optimizer], Site | None]] = []
        self._taken: Counter[str] = Counter()
        # A weak reference's callback can run at any allocation, so it only takes note.
        self._dead: list[tuple[int, Slot | Owner]] = []

    def slot(self, tensor: Tensor) -> Slot:
        key = id(tensor)
        slot = self.slots.get(key)
        if slot is None or slot.tensor() is not tensor:
            self._bury()
            bit = self._free_bits.pop() if self._free_bits else 4 << len(self._by_bit)
            # A lazy module's parameter refuses `.shape`.
            param = Param(f"parameter{list(tensor.size())}", tuple(tensor.size()), number=next(self._numbers))
            slot = Slot(_nothing, param, bit, opaque=not issubclass(type(tensor), nn.Parameter))
            self._hold(slot, tensor)
            self.slots[key] = self._by_bit[bit] = slot
            self._unnamed.append(slot)
            self.on_new(slot)
        return slot

    def let_go(self, tensor: Tensor) -> Callable[[], None]:
        """Drop the weak reference to a tensor, until the function returned is called."""
        slot = self.find(tensor)
        if slot is None:
            return _nothing
        slot.tensor = _nothing
        return lambda: self._hold(slot, tensor)

    def _hold(self, slot: Slot, tensor: Tensor) -> None:
        key = id(tensor)
        slot.tensor = weakref.ref(tensor, lambda _: self._dead.append((key, slot)))

    def find(self, tensor: object) -> Slot | None:
        slot = self.slots.get(id(tensor))
        return slot if slot and slot.tensor() is tensor else None

    def expect(self, optimizer: Optimizer, made: Site | None) -> None:
        """Whether it is a wrapper shows only once its own `__init__` has ended."""
        self._expected.append((weakref.ref(optimizer), made))

    def refresh(self) -> None:
        """Take in the optimizers that have been made, and drop what has been let go of."""
        if self._dead:
            self._bury()
        while self._expected:
            reference, made = self._expected.pop(0)
            if (optimizer := reference()) and (owner := self.owner(optimizer)):
                owner.opt.made = made

    def owner(self, optimizer: Optimizer) -> Owner | None:
        """The optimizer's record, brought up to date with its parameter groups."""
        key = id(optimizer)
        owner = self.owners.get(key)
        if owner is None or owner.optimizer() is not optimizer:
            if next(inner_optimizers(optimizer), None) is not None:
                return None
            self._bury()
            reference = weakref.ref(optimizer, lambda _: self._dead.append((key, new)))
            kind = type(optimizer).__name__
            new = owner = self.owners[key] = Owner(reference, Opt(kind, kind, number=next(self._numbers)))
            self._unnamed.append(owner)
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if list(map(id, tensors)) != owner.ids:
            self._fill(owner, tensors)
        return owner

    def params(self, mask: int) -> Params:
        return params_of(self.slots_in(mask))

    def slots_in(self, mask: int) -> list[Slot]:
        digits = bin(mask)[:1:-1]
        found = (self._by_bit.get(1 << place) for place, digit in enumerate(digits) if digit == "1")
        return [slot for slot in found if slot]

    def _bury(self) -> None:
        while self._dead:
            key, thing = self._dead.pop()
            if isinstance(thing, Slot):
                del self.slots[key], self._by_bit[thing.bit]
                self._free_bits.append(thing.bit)
                self._emit(Gone(thing.param))
            else:
                self._fill_owners(self.owners.pop(key), [])
                self._emit(Gone(thing.opt))

    @property
    def has_unnamed(self) -> bool:
        return bool(self._unnamed)

    def name(self, names: Names) -> None:
        for leaf in names.leaves:
            if (tensor := leaf()) is not None:
                self.slot(tensor)
        for thing in self._unnamed:
            if isinstance(thing, Owner):
                name = names.of(thing.optimizer()) or thing.opt.kind
                self._taken[name] += 1
                thing.opt.name = name if self._taken[name] == 1 else f"{name}#{self._taken[name]}"
            elif (tensor := thing.tensor()) is not None:
                self._describe(thing.param, tensor, names)
        self._unnamed.clear()

    def _describe(self, param: Param, tensor: Any, names: Names) -> None:
        # A module may have dropped it since, or hold a gathered copy in its place for the moment.
        sights = [names, *self.early] if param.owners else [names]
        param.name = next(filter(None, (sight.of(tensor) for sight in sights)), param.name)
        param.shape = tuple(tensor.size())
        param.unregistered = id(tensor) in names.unregistered
        param.thawed = any(id(tensor) in early.frozen for early in self.early)
        param.evaluating = id(tensor) in names.evaluating
        if origin := self._origins.of(tensor):
            param.origin, param.made = origin
        elif not any(id(tensor) in sight.in_modules for sight in sights):
            param.origin = "bare"
        if not param.owners and param.origin != "forward" and looks_designed(tensor):
            param.origin = "given"

    def _fill(self, owner: Owner, tensors: Iterable[Tensor]) -> None:
        slots = [self.slot(tensor) for tensor in tensors]
        owner.opt.grown |= owner.opt.steps > 0 and len(slots) > len(owner.slots)
        self._fill_owners(owner, slots)
        owner.ids = [id(slot.tensor()) for slot in slots]
        owner.mask = sum({slot.bit for slot in slots})
        owner.opt.params = [slot.param for slot in slots]

    def _fill_owners(self, owner: Owner, slots: list[Slot]) -> None:
        # Parameters with the same owners share one set, which keeps grouping them by it cheap.
        shared: dict[frozenset[Opt], frozenset[Opt]] = {}
        for slot in owner.slots:
            owners = slot.param.owners - {owner.opt}
            slot.param.owners = shared.setdefault(owners, owners)
        for slot in slots:
            owners = slot.param.owners | {owner.opt}
            slot.param.owners = shared.setdefault(owners, owners)
        owner.slots = slots
