"""Watching a live program, and telling its training as a stream of events."""

import gc
import traceback
from collections.abc import Callable
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradtight.audit.events import Clip, Event, Read, Wake
from gradtight.audit.observer.backwards import Passes
from gradtight.audit.observer.clips import Handling
from gradtight.audit.observer.gradients import Gradients
from gradtight.audit.observer.origins import Origins
from gradtight.audit.observer.registry import Registry
from gradtight.audit.observer.replicas import Replicas
from gradtight.audit.observer.sampling import Attention
from gradtight.audit.observer.schedulers import Schedulers
from gradtight.audit.observer.steps import Updates
from gradtight.audit.observer.trace.full_trace import CloseUp
from gradtight.probe.backwards import watch_backwards
from gradtight.probe.hooks import Hooks
from gradtight.probe.names import Names
from gradtight.probe.sites import call_site
from gradtight.probe.steps import watch_steps

_MOST_ERRORS = 8
_SEARCHES = 4
_SHARDED = "the graph of sharded parameters, and so dead-term, stale-graph, stale-cast, rank-drift and some leaks"


class Observer:
    """`sink` takes each event and says whether it was news. `stepped` is called as each step ends."""

    def __init__(self, sink: Callable[[Event], bool], stepped: Callable[[], object]) -> None:
        self.steps = 0
        self.attention = Attention(self._woken)
        self._sink = sink
        self._stepped = stepped
        self._errors: dict[str, str] = {}
        self._made_trainable: WeakValueDictionary[int, Optimizer] = WeakValueDictionary()
        emit = self._emit
        hooks = self._hooks = Hooks(self._failed)
        registry = self._registry = Registry(Origins(hooks, lambda: self._closeup.depth.inside), emit)
        gradients = self._gradients = Gradients(hooks, registry, emit)
        closeup = CloseUp(hooks, registry, gradients, self.attention, emit)
        self._closeup: CloseUp = closeup
        passes = Passes(hooks, registry, gradients, closeup, self.attention, emit)
        self.replicas = Replicas(hooks)
        self._updates = Updates(registry, gradients, closeup, passes, self.replicas, self.attention, emit, self._count)
        self._schedulers = Schedulers(hooks, registry, emit, lambda: self.steps)
        Handling(hooks, registry, gradients, passes, self.attention, emit)
        watch_backwards(hooks, passes, closeup.differentiated)
        watch_steps(hooks, self._updates)
        hooks.around(Optimizer, "__init__", lambda optimizer, *_, **__: optimizer, self._optimizer_made)
        hooks.around(torch.utils, "swap_tensors", self._let_go, lambda holds, *_: [hold() for hold in holds])

    def adopt_existing(self) -> None:
        """Find the optimizers and schedulers that were made before the watching began."""
        self._hooks.run(self._adopt)

    def close(self) -> None:
        self._hooks.run(self.attention.wake)
        self._closeup.tracer.wanted = False
        self._hooks.close()

    def unchecked(self) -> list[str]:
        compiled = [f"{Path(line.file).name}:{line.number}" for line in self._closeup.tracer.compiled]
        return [
            *(f"the inside of the compiled call at {place}" for place in sorted(compiled)),
            *([_SHARDED] if self.replicas.sharded else []),
        ]

    def failures(self) -> list[str]:
        return [f"a probe failed, so findings may be missing: {error}" for error in self._errors.values()]

    def yet_to_step(self) -> list[str]:
        """The optimizers that hold trainable parameters which no optimizer has stepped on.

        A network that has been frozen since its optimizer was made counts, as a GAN freezes its two by turns.
        """
        self._registry.refresh()
        owners = list(self._registry.owners.values())
        trained = {slot for owner in owners if owner.steps for slot in owner.slots}
        names = []
        for owner in owners:
            rest = [slot.tensor() for slot in owner.slots if slot not in trained]
            was_trainable = id(owner.optimizer()) in self._made_trainable
            if rest and (was_trainable or any(tensor is not None and tensor.requires_grad for tensor in rest)):
                names.append(owner.opt.name)
        return names

    def _adopt(self) -> None:
        things = gc.get_objects()
        kinds = {kind for kind in set(map(type, things)) if issubclass(kind, Optimizer | LRScheduler)}
        for thing in [thing for thing in things if type(thing) in kinds] if kinds else ():
            if isinstance(thing, Optimizer) and "param_groups" in vars(thing):
                self._registry.expect(thing, None)
            elif isinstance(thing, LRScheduler) and "optimizer" in vars(thing):
                self._schedulers.add(thing, thing.optimizer, None)
        self._closeup.tracer.guard_compiler()

    def _optimizer_made(self, optimizer: Optimizer, _: object, error: BaseException | None) -> None:
        if error is None:
            self._registry.expect(optimizer, call_site())
            groups = vars(optimizer).get("param_groups", [])
            if any(parameter.requires_grad for group in groups for parameter in group["params"]):
                self._made_trainable[id(optimizer)] = optimizer
            if not self.steps and len(self._registry.early) < _SEARCHES:
                self._registry.early.append(Names())
            self._closeup.tracer.guard_compiler()

    def _let_go(self, *tensors: torch.Tensor) -> list[Callable[[], None]]:
        """`Module.to` swaps the contents of sharded and other special parameters, but not under a weak reference."""
        for tensor in tensors:
            self._closeup.operations.flows.put(tensor, {})
            self._gradients.let_go(tensor)
        return [self._registry.let_go(tensor) for tensor in tensors]

    def _emit(self, event: Event) -> None:
        # An optimizer that clips inside its `step` does so before it uses the gradient.
        if self._updates.pending and not isinstance(event, Clip | Read):
            self._updates.flush()
        if self._sink(event):
            self.attention.news()

    def _woken(self) -> None:
        self._emit(Wake(dict(self._updates.dozed)))
        self._updates.dozed.clear()
        self._gradients.restart()

    def _count(self) -> None:
        self.steps += 1
        self._stepped()

    def _failed(self, error: Exception) -> None:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{Path(frame.filename).name}:{frame.lineno}"
        if len(self._errors) < _MOST_ERRORS:
            self._errors.setdefault(place, f"{type(error).__name__}: {error} ({place})")
