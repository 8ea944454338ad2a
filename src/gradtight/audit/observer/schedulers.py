"""Learning-rate schedulers, and the epochs that tell whether one has had its turn."""

import weakref
from types import FunctionType
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data.dataloader import _BaseDataLoaderIter

from gradtight.audit.events import Epoch, Schedule, SchedulerStep
from gradtight.audit.observer.probe import Observed, Probe
from gradtight.probe.sites import Site, call_site
from gradtight.probe.steps import innermost


class Schedulers(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._known: weakref.WeakKeyDictionary[Any, tuple[Schedule, int]] = weakref.WeakKeyDictionary()
        self._passes: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._opened: weakref.WeakSet[Schedule] = weakref.WeakSet()
        self._epoch_began = -1
        # Subclasses override `__init__` and `step` without calling the base's, but all set these attributes.
        observed.hooks.around(LRScheduler, "__setattr__", self._set)
        # Private: the iterator of every DataLoader.
        observed.hooks.around(_BaseDataLoaderIter, "__next__", self._next_batch, self._got_batch)

    def found(self, thing: Optimizer | LRScheduler) -> None:
        if isinstance(thing, LRScheduler):
            self.add(thing, thing.optimizer, None)

    def add(self, scheduler: LRScheduler, optimizer: Any, made: Site | None) -> None:
        schedule = Schedule(type(scheduler).__name__, made)
        self._known[scheduler] = schedule, self.observed.steps
        self._tick(schedule, optimizer, None)

    def _set(self, scheduler: LRScheduler, name: str, value: Any) -> None:
        if name == "optimizer" and scheduler not in self._known:
            self.add(scheduler, value, call_site())
        elif name == "last_epoch" and (known := self._known.get(scheduler)) and known[1] != self.observed.steps:
            self._look_inside(scheduler, known[0])
            self._tick(known[0], scheduler.optimizer, call_site())

    def _look_inside(self, scheduler: LRScheduler, schedule: Schedule) -> None:
        """Once, at its first step, when its `__init__` is sure to have ended."""
        if schedule not in self._opened:
            self._opened.add(schedule)
            values = [value if type(value) in (list, tuple) else [value] for value in vars(scheduler).values()]
            held = [item for items in values for item in items]
            links = [item for item in held if isinstance(item, LRScheduler) and item in self._known]
            schedule.holds = frozenset(self._known[link][0] for link in links)
            codes = [item.__code__ for item in held if isinstance(item, FunctionType)]
            schedule.functions = tuple((code.co_code, code.co_consts) for code in codes)

    def _tick(self, schedule: Schedule, optimizer: Any, site: Site | None) -> None:
        # A wrapper shares its groups with the optimizer inside, or copies their rates to it.
        groups = {id(group) for group in optimizer.param_groups}
        inner = innermost(optimizer)
        self.observed.registry.owner(inner)
        schedule.drives = frozenset(
            owner.opt
            for owner in self.observed.registry.owners.values()
            if (other := owner.optimizer()) and (other is inner or id(other.param_groups[0]) in groups)
        )
        self.observed.emit(SchedulerStep(schedule, site))

    def _next_batch(self, batches: Any) -> Any:
        if batches._num_yielded == 0:
            self._passes[batches] = self.observed.steps
        elif 0 <= self._passes.get(batches, -1) < self.observed.steps:
            began, self._passes[batches] = self._passes[batches], -1
            if began != self._epoch_began:  # loaders that are zipped begin one epoch between them
                self._epoch_began = began
                self.observed.emit(Epoch(finished=False))
        return batches

    def _got_batch(self, batches: Any, _: object, error: BaseException | None) -> None:
        if isinstance(error, StopIteration) and self._passes.pop(batches, 0) == -1:
            self.observed.emit(Epoch(finished=True))
