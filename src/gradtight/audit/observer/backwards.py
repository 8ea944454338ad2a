"""Turning each backward pass into an event, with its graph and a sketch of its gradient in a close look."""

from collections import deque
from collections.abc import Callable

from gradtight._torch.node_kinds import label
from gradtight._torch.nodes import Node, backward_code, function_of
from gradtight.audit.events import Backward, Culprit, Event, Graph, Sketch
from gradtight.audit.observer.gradients import Gradients, gradient_of
from gradtight.audit.observer.graph_changes import Shapes
from gradtight.audit.observer.nan_origin import Tripwire, is_singular
from gradtight.audit.observer.registry import Registry, Slot, params_of
from gradtight.audit.observer.sampling import Attention
from gradtight.audit.observer.trace.full_trace import CloseUp
from gradtight.audit.observer.trace.graph import Walk
from gradtight.audit.observer.trace.reach import inputs_first
from gradtight.probe.backwards import BackwardCall
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site
from gradtight.probe.values import is_finite, sample

_MOST_SITES = 1024
_MOST_TRIPWIRES = 64


class Passes:
    def __init__(
        self,
        hooks: Hooks,
        registry: Registry,
        gradients: Gradients,
        closeup: CloseUp,
        attention: Attention,
        emit: Callable[[Event], object],
    ) -> None:
        self._hooks = hooks
        self._registry = registry
        self._gradients = gradients
        self._closeup = closeup
        self._attention = attention
        self._emit = emit
        self._names: dict[Site, str | None] = {}
        self._shapes = Shapes()
        self._singular: dict[Site, list[tuple[str, Site | None]]] = {}
        self.running: BackwardCall | None = None
        self.last_risk = -1
        """The last pass whose loss was not finite, or had an operation that can make a finite loss's gradient NaN."""
        self._graph: Graph | None = None
        self._before: Sketch = {}
        # What is needed to explain a non-finite gradient, for the last few passes.
        self._evidence: deque[tuple[bool, Culprit | None, Tripwire | None]] = deque(maxlen=8)

    def backward_begin(self, call: BackwardCall) -> None:
        self._gradients.busy = False
        self._registry.refresh()
        self._attention.restless |= call.scale != 1
        if self._shapes.is_new(call):
            self._attention.news()
            # In a warm-up, the total may be the very tensor of its only term, and so have had that term's name.
            self._names.pop(call.site, None)
        empty = [(t := slot.tensor()) is None or gradient_of(t) is None for slot in self._registry.slots.values()]
        walk = None if self._attention.skips((call.site, sum(empty))) else self._examine(call)
        self.running = call
        forward, self._closeup.operations.culprit = self._closeup.operations.culprit, None
        finite, tripwire = all(map(is_finite, call.losses)), self._arm(call, walk)
        self._evidence.append((finite, forward, tripwire))
        if tripwire or not finite:
            self.last_risk = self._attention.passes

    def _examine(self, call: BackwardCall) -> Walk | None:
        registry = self._registry
        new = call.site not in self._names and len(self._names) < _MOST_SITES
        close = self._gradients.close = self._attention.close
        walk = Walk(call.losses, registry) if close else None
        if close:
            for owner in list(registry.owners.values()):
                if optimizer := owner.optimizer():
                    registry.owner(optimizer)
        if new:
            self._names[call.site] = next(map(self._closeup.name().of_loss, call.losses), None)
        elif registry.has_unnamed:
            self._closeup.name()
        self._gradients.settle(list(registry.slots.values()), thorough=True)
        if walk:
            self._attention.walked(len(walk.edges))
            self._graph = self._closeup.describe(walk, call)
            self._before = _sketch(registry.slots_in(walk.mask))
        return walk

    def backward_end(self, call: BackwardCall, error: BaseException | None) -> None:
        graph, before = self._graph, self._before
        self.running, self._graph, self._before = None, None, {}
        if tripwire := self._evidence[-1][2]:
            tripwire.disarm()
        if error is None and self._attention.dozing:
            self._attention.count()
            return
        self._attention.wake()
        if isinstance(error, RuntimeError) and graph is None:
            graph = self._closeup.describe(Walk(call.losses, self._registry), call)
        slots = self._gradients.written(list(self._registry.slots.values()), call.site)
        sketch = None
        if graph:
            sketch = _difference(_sketch(slots), before)
            zero = {param for param, values in sketch.items() if not values.any()}
            graph.flat = {cut: params & zero for cut, params in graph.flat.items() if params & zero}
            for slot in slots:
                # Private: torch has no public way to ask whether a tensor has hooks.
                slot.always_read |= bool(getattr(slot.tensor(), "_backward_hooks", None))
        self._report(call, slots, graph, sketch, failed=error is not None)
        self._attention.count()

    def reentered(self, node: Node) -> None:
        """This node's backward is running another, as a checkpoint's does, whatever its class is called."""
        if function := function_of(node):
            self._registry.reentrant.add(backward_code(function))

    def catch_up(self, slots: list[Slot]) -> None:
        """Report what has happened to these gradients, also from a hook in the middle of a backward."""
        if self.running is None:
            self._gradients.settle(slots, thorough=False)
        elif written := self._gradients.written(slots, self.running.site):
            self._report(self.running, written, None, None, failed=False)

    def culprit(self) -> Culprit | None:
        for finite, forward, tripwire in self._evidence:
            if not finite:
                return forward or (tripwire and tripwire.culprit()) or Culprit(None, None, in_backward=False)
            if tripwire and (found := tripwire.culprit()):
                return found
        return None

    def _report(
        self, call: BackwardCall, slots: list[Slot], graph: Graph | None, sketch: Sketch | None, failed: bool
    ) -> None:
        written = params_of(slots)
        self._emit(
            Backward(
                call.site,
                written,
                call.scales,
                self._names.get(call.site),
                graph,
                sketch,
                failed,
                self._evidence[-1][0],
            )
        )
        self._gradients.after_backward(slots)

    def _arm(self, call: BackwardCall, walk: Walk | None) -> Tripwire | None:
        """Between close looks, only a loss that is known to have a singular operation is walked."""
        known = self._singular.get(call.site, [])
        if walk is None and not 0 < len(known) <= _MOST_TRIPWIRES:
            return None
        order = walk.edges if walk else inputs_first(loss.grad_fn for loss in call.losses if loss.grad_fn)
        nodes = [node for node in order if is_singular(node)][-4 * _MOST_TRIPWIRES :]
        sites: list[Site | None] = [None] * len(nodes)
        if [name for name, _ in known] == list(map(label, nodes)):
            sites = [site for _, site in known]
        if walk and call.site in self._names:
            sites = [site or walk.site_of(node) for node, site in zip(nodes, sites, strict=True)]
            self._singular[call.site] = list(zip(map(label, nodes), sites, strict=True))
        return Tripwire(self._hooks, zip(nodes, sites, strict=True)) if nodes else None


def _sketch(slots: list[Slot]) -> Sketch:
    gradients = ((slot.param, gradient_of(tensor)) for slot in slots if (tensor := slot.tensor()) is not None)
    samples = ((param, sample(gradient)) for param, gradient in gradients if gradient is not None)
    return {param: values for param, values in samples if values is not None}


def _difference(after: Sketch, before: Sketch) -> Sketch:
    return {p: values - before[p] if p in before else values for p, values in after.items()}
