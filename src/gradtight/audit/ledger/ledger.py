"""The ledger: it follows each gradient from the backward that made it to the step or clearing that ends it."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any, TypeVar

from gradtight.audit import events as e
from gradtight.audit.ledger.bounds import Bounds
from gradtight.audit.ledger.changes import (
    Forgotten,
    GradientCleared,
    GradientClipped,
    GradientUsed,
    GradientWritten,
    GraphWalked,
)
from gradtight.audit.ledger.contributions import Contribution, by_owners, consolidated
from gradtight.audit.ledger.history import Discards, History, LossHistory
from gradtight.audit.ledger.reads import Reads
from gradtight.audit.ledger.steps import StepStatistics
from gradtight.audit.ledger.timeline import Timeline
from gradtight.probe.sites import Site

E = TypeVar("E")

# A clip with a higher limit is there to measure the norm.
_NO_LIMIT = 1e5
# More lines than any model stops its gradient at.
_MOST_STOPS = 64


class Ledger:
    """It takes each event first, and then hands it to the rules that have subscribed to its class."""

    def __init__(self) -> None:
        self.history = History()
        self.timeline = Timeline()
        self.contributions: list[Contribution] = []
        self._steps = StepStatistics(self.history)
        self._reads = Reads(self.history)
        self._bounds = Bounds(self.history)
        self._subscribers: dict[type, list[Callable[[Any], None]]] = {
            e.Forward: [self._steps.ran],
            e.Backward: [self._backward],
            e.OptimizerStep: [self._step],
            e.Clear: [self._clear],
            e.Read: [self._read],
            e.Assign: [self._assign],
            e.PutBack: [self._put_back],
            e.Rescale: [self._rescale],
            e.Clip: [self._clip],
            e.Move: [self._reads.moved],
            e.Edit: [self._reads.edited],
            e.UnexaminedSteps: [self._unexamined],
            e.Freed: [self._freed],
        }

    def subscribe(self, kind: type[E], handler: Callable[[E], None]) -> None:
        """To one of the observer's events, of the ledger's (see `changes`), or of a rule's own probe."""
        self._subscribers.setdefault(kind, []).append(handler)

    def record(self, event: object) -> bool:
        """Take in one event, and say whether it showed a pattern that had not been seen."""
        known = self.history.patterns
        self._publish(event)
        if self.timeline.open:
            self.timeline.add_event(event, self.history.last_loss)
        return self.history.patterns > known

    def contributions_to(self, params: e.Params) -> list[Contribution]:
        return [contribution for contribution in self.contributions if not contribution.params.isdisjoint(params)]

    def _publish(self, event: object) -> None:
        for handler in self._subscribers.get(type(event), ()):
            handler(event)

    def _backward(self, event: e.Backward) -> None:
        history, groups = self.history, by_owners(event.written)
        writes = frozenset().union(*groups)
        turn = self._steps.turn(event.site, writes)
        key = event.site, writes, turn
        loss = history.losses.get(key) or history.add_pattern(
            history.losses, key, LossHistory(event.site, event.name, writes, turn)
        )
        loss.name = event.name or loss.name
        loss.count += 1
        loss.failed |= event.failed
        if event.graph:
            _add_graph(loss, event.graph)
            self._publish(GraphWalked(loss, event.graph, event.sample))
        made = []
        for owners, params in groups.items():
            made.append(Contribution(loss, params, owners, non_finite=not event.finite))
            if not owners:
                history.unowned.setdefault(loss, Counter()).update(params)
            elif event.sample is not None:
                made[-1].sample = {param: event.sample[param] for param in params if param in event.sample}
        self._publish(GradientWritten(event, loss, made))
        for contribution in self.contributions:
            contribution.latest = False
        self._add(made)
        self._steps.wrote(loss, event.written)

    def _add(self, made: list[Contribution]) -> None:
        # The contributions of one event have different owners, so only those before them can be of their kind.
        self.contributions = consolidated(self.contributions + made) if self.contributions else made

    def _remove(self, params: e.Params) -> list[Contribution]:
        """Take these parameters out of their contributions, and return those."""
        touched = self.contributions_to(params)
        for contribution in touched:
            contribution.params -= params
        self.contributions = [contribution for contribution in self.contributions if contribution.params]
        return touched

    def _step(self, event: e.OptimizerStep) -> None:
        contributions = self.contributions_to(self._steps.params_of(event.opt))
        self._publish(GradientUsed(event, contributions))
        self._steps.stepped(event, contributions)

    def _clear(self, event: e.Clear) -> None:
        touched = self._remove(event.params)
        rightly = any(contribution.non_finite for contribution in touched)
        for contribution in touched:
            if contribution.params:
                continue
            loss = contribution.loss
            for opt in contribution.owners:
                self._steps.cleared(opt, event.site)
                left = [other for other in self.contributions if opt in other.owners]
                if loss and not (contribution.used_by or rightly or _holds_unused(left, loss)):
                    self._discard(loss.cleared, opt, contribution.count, event.site)
                    if not contribution.read:
                        self._discard(loss.cleared_unread, opt, contribution.count, event.site)
                if not left:
                    self._publish(GradientCleared(opt))

    def _discard(self, table: dict[e.Opt, Discards], opt: e.Opt, count: int, site: Site | None) -> None:
        step = self.history.of(opt).steps
        discards = table.get(opt) or table.setdefault(opt, Discards(step, step, site))
        discards.count += count
        discards.steps += discards.last_step != step
        discards.last_step = step

    def _read(self, event: e.Read) -> None:
        if event.of_input and (loss := self.history.last_loss):
            loss.for_input = loss.tapped = True
        self._reads.read(event, self.contributions_to(event.params))

    def _put_back(self, event: e.PutBack) -> None:
        for owners, params in by_owners(event.params).items():
            written = (loss for loss in self.history.losses.values() if loss.site is event.backward)
            loss = next((loss for loss in written if owners <= loss.writes), None)
            if loss is None:
                continue
            for opt in owners:
                self._discard(loss.set_aside, opt, 1, event.site)
            if held := params & event.held:  # a later step may yet use it
                self._add([Contribution(loss, held, owners, read=True, latest=False)])

    def _assign(self, event: e.Assign) -> None:
        if event.computed:
            self._reads.assigned()
        self._add([Contribution(None, params, owners) for owners, params in by_owners(event.params).items()])
        self._steps.assigned(event.params)

    def _rescale(self, event: e.Rescale) -> None:
        # Any new value of a scalar is a multiple of the old one, so this may well be an assignment.
        if all(math.prod(param.shape) == 1 for param in event.params):
            self._reads.assigned()
        contributions = self.contributions_to(event.params)
        # Gradient that is decayed after its step, in place of being cleared, is kept on purpose.
        if all(contribution.used_by for contribution in contributions):
            for contribution in contributions:
                contribution.loss, contribution.used_by = None, frozenset()

    def _clip(self, event: e.Clip) -> None:
        if not event.limit < _NO_LIMIT:
            self._read(e.Read(event.params))
            return
        contributions = self.contributions_to(event.params)
        for contribution in contributions:
            contribution.non_finite |= event.norm is not None and not math.isfinite(event.norm)
        self._publish(GradientClipped(event, contributions))

    def _unexamined(self, event: e.UnexaminedSteps) -> None:
        self.contributions = []
        for opt in self.history.optimizers:
            self._publish(GradientCleared(opt))
        for opt, steps in event.steps.items():
            stats = self.history.of(opt)
            stats.unexamined += steps
            stats.last_step = self.history.steps
            stats.waiting.clear()

    def _freed(self, event: e.Freed) -> None:
        if isinstance(event.thing, e.Param):
            self._remove(frozenset({event.thing}))
        if self._bounds.forget(event.thing):
            if isinstance(event.thing, e.Opt):
                self._steps.forget(event.thing)
            self._publish(Forgotten(event.thing))


def add_stops(known: dict[e.StopGradient, set[e.Param]], found: dict[e.StopGradient, e.Params]) -> None:
    """Add the owned parameters behind each stop-gradient to those that are known."""
    for stop, params in found.items():
        if stop in known or len(known) < _MOST_STOPS:
            known.setdefault(stop, set()).update(param for param in params if param.owners)


def _holds_unused(contributions: list[Contribution], loss: LossHistory) -> bool:
    return any(each.loss is loss and not each.used_by for each in contributions)


def _add_graph(loss: LossHistory, graph: e.GraphSummary) -> None:
    loss.walked += 1
    loss.traced += graph.traced
    loss.made = graph.made or loss.made
    loss.on_data |= graph.on_data
    loss.tapped |= graph.tapped
    loss.reached.update(param for param in graph.reached if param.owners)
    loss.order |= graph.order
    add_stops(loss.stops, graph.stops)
