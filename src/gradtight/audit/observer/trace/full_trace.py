"""A close look: the forward is traced, each backward's graph is walked."""

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from gradtight.audit.events import Event, Forward, Graph, Move, Read
from gradtight.audit.observer.gradient_reads import Peek, peek
from gradtight.audit.observer.gradients import Gradients
from gradtight.audit.observer.registry import HIDDEN, INPUT, Owner, Registry, Slot
from gradtight.audit.observer.sampling import Attention
from gradtight.audit.observer.trace.graph import Walk
from gradtight.audit.observer.trace.operations import SCALED, Operations, tensors_in
from gradtight.audit.observer.trace.reach import reach
from gradtight.audit.observer.trace.stale import find_stale, now
from gradtight.audit.observer.trace.taint import merged
from gradtight.audit.observer.trace.terms import behind, find_sums, find_terms
from gradtight.audit.observer.weights import Weights
from gradtight.probe.backwards import BackwardCall
from gradtight.probe.calls import watch_calls
from gradtight.probe.hooks import Hooks
from gradtight.probe.names import Names
from gradtight.probe.sites import Site, call_site
from gradtight.tracing.operations import Tracer

_MOST_SITES = 256
_DERIVATIVES_TRACED = 4


class CloseUp:
    def __init__(
        self,
        hooks: Hooks,
        registry: Registry,
        gradients: Gradients,
        attention: Attention,
        emit: Callable[[Event], object],
    ) -> None:
        self.depth, self._calls = watch_calls(hooks, self._called, self._returned)
        self.operations = Operations(registry, lambda: self.depth.inside)
        self._weights = Weights(registry, emit)
        self.tracer = Tracer(hooks, self._saw, self._weights.editing)
        self._networks: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._registry = registry
        self._gradients = gradients
        self._attention = attention
        self._emit = emit
        self._since = 0
        self._tapped = False
        self._derivatives: Counter[Site] = Counter()

    @property
    def tracing(self) -> bool:
        return self.tracer.wanted and self.tracer.budget > 0

    def name(self) -> Names:
        names = Names(self._networks.values())
        self._registry.name(names)
        return names

    def before_step(self) -> None:
        if self._registry.has_unnamed:
            self.name()
        if self.tracer.wanted:
            self.flush()
            self.tracer.suspend()

    def resume(self) -> None:
        """Start or stop tracing. Call it only between torch's operations."""
        wanted = self._attention.close and bool(self._registry.owners)
        if wanted and not self.tracer.wanted:
            self._since = now()
        elif self.tracer.wanted and not wanted:
            self.operations.flows.clear()
        self.tracer.wanted = wanted
        # A compiled function would be compiled again if modules were called in another way.
        self._calls.switch(on=self._attention.close or bool(self.tracer.compiled))
        self.tracer.resume()

    def stepped(self, owner: Owner, slots: list[Slot], site: Site) -> None:
        self._weights.stepped(owner.opt, slots, site, closely=self._attention.close or self.tracer.wanted)
        if self.tracer.wanted:
            self.operations.flows.expire(owner.mask)
            self.operations.last_reached &= ~owner.mask

    def describe(self, walk: Walk, call: BackwardCall) -> Graph:
        self.flush()
        self._calls.switch(on=True)
        graph = walk.describe(call.site)
        graph.stale = find_stale(walk, list(self._weights.changes.values()))
        graph.tapped |= self._tapped
        whole = all(age >= self._since for age in walk.age.values() if age >= 0)
        graph.measuring |= self.operations.take_measuring()
        graph.differentiated = self._registry.params(self.operations.differentiated)
        self.operations.differentiated = 0
        self.operations.last_reached = walk.mask & ~(INPUT | HIDDEN)
        graph.first_layers, self.operations.on_data = frozenset(self.operations.on_data), set()
        graph.traced = whole and self.tracing
        if self.tracing:
            flow = merged(map(self.operations.flows.of, call.losses))
            graph.cuts = behind(flow, self._registry)
            graph.terms = find_terms(walk)
            graph.sums = find_sums(walk) if whole else frozenset()
            graph.scaled_penalty = next(((c.site, self.operations.scale) for c in flow if c.how == SCALED), None)
        self.operations.flows.forget_numbers()
        self._tapped = False
        self.tracer.renew()
        if moved := self._weights.moved():
            self._emit(Move(moved))
        return graph

    def differentiated(self, outputs: Sequence[Any], result: Any) -> None:
        """A penalty that comes every so many steps can change nothing in the graph, so its first few are traced."""
        site = call_site()
        if self._derivatives[site] < _DERIVATIVES_TRACED and len(self._derivatives) < _MOST_SITES:
            self._derivatives[site] += 1
            self._attention.news()
            if not self.tracer.wanted:
                self.resume()
                self.operations.saw("autograd.grad", [outputs], {}, result)

    def flush(self, returned: int = 0, site: Site | None = None) -> None:
        if used := self.operations.used:
            self.operations.used = {}
            self._emit(Forward(used, self._registry.params(returned), site))

    def _called(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._registry.refresh()
        self.resume()
        if self.tracing:
            self.flush()
            self._networks[id(module)] = module
            self.operations.call = call_site()
            # Private: the deprecated `register_backward_hook` leaves no trace in the graph.
            self._tapped = self._tapped or any(part._backward_hooks for part in module.modules())

    def _returned(self, output: Any) -> None:
        if self.operations.used:
            mask = 0
            for tensor in [*tensors_in(output), *tensors_in(getattr(output, "__dict__", None))]:
                mask |= reach(tensor.grad_fn, self._registry) if tensor.grad_fn else 0
            self.flush(mask, self.operations.call)

    def _saw(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "grad" and isinstance(result, Tensor):
            slot = self._registry.find(args[0])
            if slot and slot.opaque and not self._gradients.busy:
                # The program's frame lies past `Hooks.run` and the mode.
                slot.always_read |= peek(sys._getframe(3)) is Peek.READ
                slot.read |= slot.always_read
            elif slot is None and not isinstance(args[0], nn.Parameter):
                self._emit(Read(frozenset(), of_input=True))
        self.operations.saw(name, args, kwargs, result)
