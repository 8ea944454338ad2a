"""The ledger: it follows each gradient from the backward that made it to the step or clearing that ends it."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from gradtight.audit import events as e
from gradtight.audit.ledger.bounds import Bounds
from gradtight.audit.ledger.clips import ClipBook
from gradtight.audit.ledger.contributions import Deposit, by_owners, consolidated
from gradtight.audit.ledger.graphs import note_graph
from gradtight.audit.ledger.history import History, Losing, Loss, Scheduling, Use
from gradtight.audit.ledger.reads import ReadBook
from gradtight.audit.ledger.scales import check_scale, rescaled, unscaled
from gradtight.audit.ledger.steps import StepBook
from gradtight.audit.ledger.timeline import Timeline
from gradtight.probe.sites import Site

# A clip with a higher limit is there to measure the norm.
_NO_LIMIT = 1e5


class Ledger:
    def __init__(self) -> None:
        self.history = History()
        self.timeline = Timeline()
        self._deposits: list[Deposit] = []
        self._patterns = 0
        self._sightings = 0
        """Of dead terms and stale graphs, which are news too."""
        self._steps = StepBook(self.history)
        self._clips = ClipBook(self.history)
        self._reads = ReadBook(self.history)
        self._bounds = Bounds(self.history)
        self._folds: dict[type, Callable[[Any], None]] = {
            e.Backward: self._backward,
            e.OptimizerStep: self._step,
            e.Clear: self._clear,
            e.Read: self._read,
            e.Assign: self._assign,
            e.Rescale: self._rescale,
            e.Unscale: self._unscale,
            e.Clip: self._clip,
            e.PutBack: self._put_back,
            e.ScaleRead: self._ask_scale,
            e.Move: self._reads.moved,
            e.Edit: self._reads.edited,
            e.NonFiniteWeights: self._ruin,
            e.Forward: self._forward,
            e.SchedulerStep: self._tick,
            e.Epoch: self._epoch,
            e.UnexaminedSteps: self._wake,
            e.Freed: self._gone,
        }

    def fold(self, event: e.Event) -> bool:
        """Take in one event, and say whether it showed a pattern that had not been seen."""
        self._folds[type(event)](event)
        if self.timeline.open:
            self.timeline.add(event, self._steps.last_loss)
        history, known = self.history, self._patterns
        tallies = len(history.losses) + len(history.mixes) + len(history.clippings) + len(history.misscaled)
        self._patterns = tallies + self._sightings
        if self._patterns > known:
            self._bounds.trim()
        return self._patterns > known

    def _on(self, params: e.Params) -> list[Deposit]:
        return [deposit for deposit in self._deposits if not deposit.params.isdisjoint(params)]

    def _backward(self, event: e.Backward) -> None:
        groups = by_owners(event.written)
        writes = frozenset().union(*groups)
        key = event.site, writes, self._steps.turn(event.site, writes)
        loss = self.history.losses.get(key)
        if loss is None:
            loss = self.history.losses[key] = Loss(event.site, event.name, *key[1:])
        loss.name = event.name or loss.name
        loss.count += 1
        loss.failed |= event.failed
        loss.scaled |= any(scale != 1 for scale in event.scales)
        if event.graph:
            known = len(loss.terms) + len(loss.stale)
            note_graph(loss, event.graph, event.sample)
            self._sightings += len(loss.terms) + len(loss.stale) - known
        for deposit in self._deposits:
            deposit.latest = False
        for owners, params in groups.items():
            sketch = event.sample and {p: event.sample[p] for p in params if p in event.sample}
            deposit = Deposit(loss, params, owners, event.scales, sketch if owners else None, spoilt=not event.finite)
            self._deposits.append(deposit)
            if not owners:
                self.history.orphans.setdefault(loss, Counter()).update(params)
        self._deposits = consolidated(self._deposits)
        self._steps.wrote(loss, event.written)
        self._clips.wrote(loss)

    def _step(self, event: e.OptimizerStep) -> None:
        deposits = self._on(self._steps.params_of(event.opt))
        for deposit in deposits:
            if not deposit.used_by:
                check_scale(self.history, deposit, event.opt, event)
        self._clips.stepped(event, deposits)
        self._steps.stepped(event, deposits)

    def _clear(self, event: e.Clear) -> None:
        touched = self._on(event.params)
        spoilt = any(deposit.spoilt for deposit in touched)
        for deposit in touched:
            deposit.params -= event.params
        self._deposits = [deposit for deposit in self._deposits if deposit.params]
        for deposit in touched:
            for opt in deposit.owners if not deposit.params else ():
                course = self.history.course(opt)
                course.cleared = event.site or course.cleared
                course.clears += 1
                self._steps.cleared.add(opt)
                if deposit.loss and not (deposit.used_by or spoilt or self._holds_unused(deposit.loss, opt)):
                    self._lose(deposit.loss.dropped, opt, deposit.count, event.site)
                    if not deposit.read:
                        self._lose(deposit.loss.lost, opt, deposit.count, event.site)
                if not any(opt in other.owners for other in self._deposits):
                    self._clips.cleared(opt)

    def _holds_unused(self, loss: Loss, opt: e.Opt) -> bool:
        return any(other.loss is loss and opt in other.owners and not other.used_by for other in self._deposits)

    def _lose(self, tally: dict[e.Opt, Losing], opt: e.Opt, count: int, site: Site | None) -> None:
        step = self.history.course(opt).steps
        losing = tally.get(opt) or tally.setdefault(opt, Losing(step, step, site))
        losing.count += count
        losing.steps += losing.last != step
        losing.last = step

    def _read(self, event: e.Read) -> None:
        if event.of_input and (loss := self._steps.last_loss):
            loss.for_input = loss.tapped = True
        self._reads.read(event, self._on(event.params))

    def _put_back(self, event: e.PutBack) -> None:
        for owners, params in by_owners(event.params).items():
            written = (loss for loss in self.history.losses.values() if loss.site is event.backward)
            loss = next((loss for loss in written if owners <= loss.writes), None)
            if loss is None:
                continue
            for opt in owners:
                self._lose(loss.ignored, opt, 1, event.site)
            if held := params & event.held:  # a later step may yet use it
                self._deposits = consolidated([*self._deposits, Deposit(loss, held, owners, read=True, latest=False)])

    def _ask_scale(self, _: e.ScaleRead) -> None:
        self.history.scale_asked = True
        for deposit in self._deposits:
            deposit.scale_asked = True

    def _ruin(self, event: e.NonFiniteWeights) -> None:
        if not (self.history.ruin or any(course.non_finite for course in self.history.courses.values())):
            self.history.ruin = event

    def _assign(self, event: e.Assign) -> None:
        if event.computed:
            self._reads.assigned()
        made = [Deposit(None, params, owners) for owners, params in by_owners(event.params).items()]
        self._deposits = consolidated(self._deposits + made)
        self._steps.wrote(None, event.params)

    def _rescale(self, event: e.Rescale) -> None:
        deposits = self._on(event.params)
        if all(math.prod(param.shape) == 1 for param in event.params):  # any new value of a scalar is a multiple
            self._reads.assigned()
        decayed = all(deposit.used_by for deposit in deposits)  # on purpose, in place of clearing
        for deposit in deposits:
            rescaled(deposit, event.factor)
            if decayed:
                deposit.loss, deposit.used_by = None, frozenset()

    def _unscale(self, event: e.Unscale) -> None:
        for deposit in self._on(event.params):
            if not deposit.used_by:
                unscaled(deposit, event)

    def _clip(self, event: e.Clip) -> None:
        if not event.limit < _NO_LIMIT:
            self._read(e.Read(event.params))
            return
        deposits = self._on(event.params)
        for deposit in deposits:
            deposit.spoilt |= event.norm is not None and not math.isfinite(event.norm)
            for opt in () if deposit.used_by else deposit.owners:
                check_scale(self.history, deposit, opt, event)
        self._clips.clipped(event, deposits)

    def _forward(self, event: e.Forward) -> None:
        for param, site in event.used.items():
            if param.owners:
                known = self.history.uses.get(param)
                returned = param in event.returned or (known is not None and known.returned)
                self.history.uses[param] = Use(site, event.site, returned)
        self._steps.ran(event.used)

    def _tick(self, event: e.SchedulerStep) -> None:
        history = self.history
        driven = sum(history.course(opt).steps for opt in event.schedule.drives)
        if event.schedule not in history.schedules:
            history.schedules[event.schedule] = Scheduling(history.steps, driven_steps=driven)
        state = history.schedules[event.schedule]
        if event.site:
            state.ticks += 1
            state.site = event.site
            if driven > state.driven_steps:
                state.idle_ticks = 0
            elif history.steps > state.last_tick:
                state.idle_ticks += 1
            state.driven_steps, state.last_tick = driven, history.steps

    def _epoch(self, event: e.Epoch) -> None:
        self.history.epochs_finished += event.finished
        self.history.epochs_begun += not event.finished

    def _wake(self, event: e.UnexaminedSteps) -> None:
        self._deposits = []
        for opt in self.history.courses:
            self._clips.cleared(opt)
        for opt, steps in event.steps.items():
            course = self.history.course(opt)
            course.unexamined += steps
            course.last_step = self.history.steps
            course.waiting.clear()

    def _gone(self, event: e.Freed) -> None:
        if isinstance(event.thing, e.Param):
            for deposit in self._deposits:
                if event.thing in deposit.params:
                    deposit.params -= {event.thing}
            self._deposits = [deposit for deposit in self._deposits if deposit.params]
        if self._bounds.forget(event.thing):
            self._steps.forget(event.thing)
            self._clips.forget(event.thing)
