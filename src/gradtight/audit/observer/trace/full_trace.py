"""A full_trace look: the forward is traced, each backward's graph is walked."""

import sys
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from gradtight.audit.events import Forward, GraphSummary, Move, Read
from gradtight.audit.observer.gradient_reads import Peek, peek
from gradtight.audit.observer.gradients import Gradients
from gradtight.audit.observer.probe import Observed, Probe
from gradtight.audit.observer.registry import HIDDEN, INPUT, Leaf, Owner
from gradtight.audit.observer.trace.graph import LossGraph, now
from gradtight.audit.observer.trace.operations import SCALED, Operations, tensors_in
from gradtight.audit.observer.trace.reach import reach
from gradtight.audit.observer.trace.taint import merged
from gradtight.audit.observer.trace.terms import behind, find_sums, find_terms
from gradtight.audit.observer.weights import Weights
from gradtight.probe.backwards import BackwardCall
from gradtight.probe.calls import watch_calls
from gradtight.probe.names import Names
from gradtight.probe.sites import Site, call_site
from gradtight.tracing.operations import Tracer

_MOST_SITES = 256
_DERIVATIVES_TRACED = 4


class FullTrace:
    """Turns the tracer on and off as sampling asks, and describes each traced backward's graph."""

    def __init__(self, observed: Observed, gradients: Gradients) -> None:
        self.depth, self._calls = watch_calls(observed.hooks, self._called, self._returned)
        self.operations = Operations(observed, lambda: self.depth.inside)
        self._weights = Weights(observed)
        self.tracer = Tracer(observed.hooks, self._saw, self._weights.editing)
        self._networks: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._observed = observed
        self._registry = observed.registry
        self._sampling = observed.sampling
        self._emit = observed.emit
        self._gradients = gradients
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
        wanted = self._sampling.full_trace and bool(self._registry.owners)
        if wanted and not self.tracer.wanted:
            self._since = now()
        elif self.tracer.wanted and not wanted:
            self.operations.flows.clear()
        self.tracer.wanted = wanted
        # A compiled function would be compiled again if modules were called in another way.
        self._calls.switch(on=self._sampling.full_trace or bool(self.tracer.compiled))
        self.tracer.resume()

    def stepped(self, owner: Owner, leaves: list[Leaf]) -> None:
        self._weights.stepped(leaves, traced=self._sampling.full_trace or self.tracer.wanted)
        if self.tracer.wanted:
            self.operations.flows.expire(owner.mask)
            self.operations.last_reached &= ~owner.mask

    def describe(self, walk: LossGraph, call: BackwardCall) -> GraphSummary:
        self.flush()
        self._calls.switch(on=True)
        graph = walk.describe(call.site)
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
            graph.stops = behind(flow, self._registry)
            graph.terms = find_terms(walk)
            graph.sums = find_sums(walk) if whole else frozenset()
            graph.scaled_penalty = next(((c.site, self.operations.scale) for c in flow if c.how == SCALED), None)
        self._observed.notify(Probe.backward_traced, call, walk, graph)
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
            self._sampling.new_pattern()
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
            self._observed.notify(Probe.module_called, module, args, kwargs)

    def _returned(self, output: Any) -> None:
        if self.operations.used:
            mask = 0
            for tensor in [*tensors_in(output), *tensors_in(getattr(output, "__dict__", None))]:
                mask |= reach(tensor.grad_fn, self._registry) if tensor.grad_fn else 0
            self.flush(mask, self.operations.call)

    def _saw(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "grad" and isinstance(result, Tensor):
            leaf = self._registry.find(args[0])
            if leaf and leaf.opaque and not self._gradients.in_torch:
                # The program's frame lies past `Hooks.run` and the mode.
                leaf.always_read |= peek(sys._getframe(3)) is Peek.READ
                leaf.read |= leaf.always_read
            elif leaf is None and not isinstance(args[0], nn.Parameter):
                self._emit(Read(frozenset(), of_input=True))
        self.operations.saw(name, args, kwargs, result)
