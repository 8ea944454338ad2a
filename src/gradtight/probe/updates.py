"""Turning each optimizer step into an event."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from gradtight.probe.closeup import CloseUp
from gradtight.probe.events import Event, Read, Step
from gradtight.probe.gradients import Gradients, gradient_of
from gradtight.probe.passes import Passes
from gradtight.probe.registry import Owner, Registry, Slot, params_of
from gradtight.probe.replicas import Replicas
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
        emit: Callable[[Event], object],
        ended: Callable[[], object],
    ) -> None:
        self.pending: _Pending | None = None
        self._registry = registry
        self._gradients = gradients
        self._closeup = closeup
        self._passes = passes
        self._replicas = replicas
        self._emit = emit
        self._ended = ended

    def step_begin(self, call: StepCall) -> None:
        self._gradients.busy = False

    def step_ready(self, call: StepCall) -> None:
        self.flush()
        self._registry.refresh()
        owner = self._registry.owner(call.optimizer)
        if owner is None:
            return
        self._closeup.before_step()
        self._passes.catch_up(owner.slots)
        step, slots = self._measure(owner, call)
        if not call.skipped:
            self._closeup.stepped(owner, slots, call.site)
            if call.rounds == 1:
                self._replicas.sample(owner, call.site)
                owner.steps += 1
        standard = type(call.optimizer).__module__.startswith("torch.")
        self.pending = _Pending(step, slots, None if standard or call.skipped else _ends(slots))
        self._gradients.busy = True

    def step_end(self, call: StepCall) -> None:
        self._gradients.busy = False
        try:
            if pending := self.pending:
                self.pending = None
                self._conclude(pending)
            self._closeup.resume()
        finally:
            if call.outer is None:
                self._ended()

    def flush(self) -> None:
        """Something has happened inside a step, such as another round of its closure."""
        if pending := self.pending:
            self.pending = None
            self._emit(pending.step)

    def _conclude(self, pending: _Pending) -> None:
        step, slots = pending.step, pending.slots
        if step.non_finite and all(is_finite(s.tensor()) for s in slots if s.param in step.non_finite):
            step.non_finite = frozenset()
        if pending.weights and step.norm and pending.weights == _ends(slots):
            self._emit(Read(params_of(slots)))
        else:
            self._emit(step)
        if pending.weights is not None:
            self._gradients.report_empty(slots)
        self._gradients.accept(slots)

    def _measure(self, owner: Owner, call: StepCall) -> tuple[Step, list[Slot]]:
        slots, gradients, trainable = [], [], []
        for slot in owner.slots:
            tensor = slot.tensor()
            if tensor.requires_grad:
                trainable.append(slot.param)
            if (gradient := gradient_of(tensor)) is not None:
                slots.append(slot)
                gradients.append(gradient)
        step = Step(owner.opt, call.site, frozenset(trainable), call.skipped, call.grad_scale)
        step.again, step.traced = call.rounds > 1, self._closeup.tracing
        if not call.skipped:
            step.norm = math.hypot(*norms(gradients)) / call.grad_scale
        if step.norm is None or not math.isfinite(step.norm):
            step.culprit = self._passes.culprit()
        if step.norm is not None and not math.isfinite(step.norm):
            step.non_finite = params_of(s for s, g in zip(slots, gradients, strict=True) if not is_finite(g))
        return step, slots


def _ends(slots: list[Slot]) -> list[float]:
    return [fingerprint(slot.tensor()) for slot in slots[:2] + slots[-2:]]
