"""Turning each optimizer step into an event."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from gradtight.audit.events import Event, Opt, Read, Step
from gradtight.audit.observer.backwards import Passes
from gradtight.audit.observer.gradients import Gradients, gradient_of
from gradtight.audit.observer.nan_weights import find_ruin
from gradtight.audit.observer.registry import Owner, Registry, Slot, params_of
from gradtight.audit.observer.replicas import Replicas
from gradtight.audit.observer.sampling import Attention
from gradtight.audit.observer.trace.full_trace import CloseUp
from gradtight.probe.steps import StepCall
from gradtight.probe.values import fingerprint, is_finite, norms


@dataclass(slots=True)
class _Pending:
    step: Step
    slots: list[Slot]
    weights: list[float] | None
    """Taken for an optimizer from outside torch, whose `step` may be only gathering gradient."""


class Updates:
    """A step is reported when it ends, so that what it did to the weights can be checked."""

    def __init__(
        self,
        registry: Registry,
        gradients: Gradients,
        closeup: CloseUp,
        passes: Passes,
        replicas: Replicas,
        attention: Attention,
        emit: Callable[[Event], object],
        ended: Callable[[], object],
    ) -> None:
        self.pending: _Pending | None = None
        self.dozed: Counter[Opt] = Counter()
        self._registry = registry
        self._gradients = gradients
        self._closeup = closeup
        self._passes = passes
        self._replicas = replicas
        self._attention = attention
        self._emit = emit
        self._ended = ended

    def step_begin(self, call: StepCall) -> None:
        self._gradients.busy = False

    def step_ready(self, call: StepCall) -> None:
        self.flush()
        self._registry.refresh()
        known = self._registry.owners.get(id(call.optimizer)) if self._attention.dozing else None
        owner = known or self._registry.owner(call.optimizer)
        if owner is None:
            return
        self._closeup.before_step()
        held = [(s, g) for s in owner.slots if (t := s.tensor()) is not None and (g := gradient_of(t)) is not None]
        slots = [slot for slot, _ in held]
        skips = self._attention.skips((call.site, owner.opt, len(slots)))
        safe = skips and self._passes.last_risk < owner.last_pass
        owner.last_pass = self._attention.passes
        norm = None if safe or call.skipped else math.hypot(*norms([g for _, g in held])) / call.grad_scale
        if safe or (skips and norm is not None and math.isfinite(norm)):
            self.dozed[owner.opt] += call.rounds == 1
        else:
            self._attention.wake()
            self._passes.catch_up(owner.slots)
            if norm is None or not math.isfinite(norm):  # perhaps because some network's weights already are
                self._check_weights(self._registry.owners.values())
            standard = type(call.optimizer).__module__.startswith("torch.")
            weights = None if standard or call.skipped else _ends(slots)
            self.pending = _Pending(self._describe(owner, call, slots, norm), slots, weights)
        if not call.skipped:
            self._closeup.stepped(owner, slots, call.site)
            if call.rounds == 1:
                self._replicas.sample(owner, call.site)
                owner.opt.steps += 1
        self._gradients.busy = True

    def step_end(self, call: StepCall) -> None:
        self._gradients.busy = False
        try:
            if pending := self.pending:
                self.pending = None
                self._conclude(pending)
            owner = self._registry.owners.get(id(call.optimizer))
            # NaN in rows that no batch uses never shows in a loss. Looking at steps 1, 2, 4, ... costs next to nothing.
            if owner and not call.skipped and owner.opt.steps.bit_count() == 1:
                self._check_weights([owner])
            was_dozing = self._attention.dozing
            if not self._passes.running:
                self._attention.rest()
            if not (was_dozing and self._attention.dozing):
                self._closeup.resume()
                if self._attention.dozing:
                    self._gradients.pause()
        finally:
            if call.outer is None:
                self._ended()

    def flush(self) -> None:
        """Something has happened inside a step, such as another round of its closure."""
        if pending := self.pending:
            self.pending = None
            self._emit(pending.step)

    def _check_weights(self, owners: Iterable[Owner]) -> None:
        for owner in list(owners):
            if not owner.ruined and (ruin := find_ruin(owner)):
                owner.ruined = True
                self._emit(ruin)

    def _conclude(self, pending: _Pending) -> None:
        step, slots = pending.step, pending.slots
        if step.non_finite and all(is_finite(s.tensor()) for s in slots if s.param in step.non_finite):
            step.non_finite = frozenset()
        if pending.weights and step.norm and pending.weights == _ends(slots):
            self._emit(Read(params_of(slots), consumed=True))
        else:
            self._emit(step)
        if pending.weights is not None:
            self._gradients.report_empty(slots)
        self._gradients.accept(slots)

    def _describe(self, owner: Owner, call: StepCall, slots: list[Slot], norm: float | None) -> Step:
        trainable = params_of([slot for slot in owner.slots if slot.tensor().requires_grad])
        step = Step(owner.opt, call.site, trainable, call.skipped, call.grad_scale, norm)
        step.again, step.traced = call.rounds > 1, self._closeup.tracing
        if norm is None or not math.isfinite(norm):
            step.culprit = self._passes.culprit()
        if norm is not None and not math.isfinite(norm):
            step.non_finite = params_of(slot for slot in slots if not is_finite(gradient_of(slot.tensor())))
        return step


def _ends(slots: list[Slot]) -> list[float]:
    return [fingerprint(slot.tensor()) for slot in slots[:2] + slots[-2:]]
