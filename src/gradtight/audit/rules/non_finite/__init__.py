"""A step uses NaN or Inf, or makes it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from gradtight.audit.events import Opt, OptimizerStep, Params
from gradtight.audit.faults import Fault, FaultLocation, named
from gradtight.audit.ledger.changes import GradientUsed
from gradtight.audit.ledger.history import LossHistory
from gradtight.audit.rule import Rule
from gradtight.probe.sites import Site

# A scaler halves its scale at each skip, so this many in a row are not its search for the right one.
_TOO_MANY_SKIPS = 20


class NanOrigin(NamedTuple):
    """The operation that first made a NaN or Inf; none, if the loss is not finite and the trace does not say why."""

    operation: str | None
    site: Site | None
    in_backward: bool


class SuspectStep(NamedTuple):
    """An event: the step that comes next is skipped by its scaler, or has a gradient that is not finite."""

    origin: NanOrigin | None


class NonFiniteWeights(NamedTuple):
    """An event: weights that this optimizer has stepped are NaN or Inf."""

    opt: Opt
    params: Params
    lost_eps: tuple[float, str] | None
    """The optimizer's eps and the weights' dtype, if the one rounds to 0 in the other."""


@dataclass
class _FirstUse:
    step: OptimizerStep
    number: int
    loss: LossHistory | None
    origin: NanOrigin | None
    count: int = 0
    """That optimizer's steps on NaN or Inf so far."""


@dataclass
class _Skips:
    """Of one optimizer: its latest steps that were all skipped."""

    count: int = 0
    origin: NanOrigin | None = None


class NonFinite(Rule):
    """Once one network's weights are NaN the others' follow, so only what came first is kept."""

    def start(self) -> None:
        self._origin: NanOrigin | None = None
        self._weights: NonFiniteWeights | None = None
        self._use: _FirstUse | None = None
        self.ledger.subscribe(SuspectStep, self._note_origin)
        self.ledger.subscribe(NonFiniteWeights, self._note_weights)
        self.ledger.subscribe(GradientUsed, self._note_step)

    def faults(self) -> Iterator[Fault]:
        if self._weights:
            yield _weights_fault(self._weights, self.history.of(self._weights.opt).site)
        elif self._use:
            yield _use_fault(self._use)
        else:
            yield from self._skipping()

    def _note_origin(self, event: SuspectStep) -> None:
        self._origin = event.origin

    def _note_weights(self, event: NonFiniteWeights) -> None:
        if not (self._weights or self._use):
            self._weights = event

    def _note_step(self, event: GradientUsed) -> None:
        step, stats = event.step, self.history.of(event.step.opt)
        if step.non_finite:
            number = stats.steps + stats.unexamined + 1
            self._use = self._use or _FirstUse(step, number, self.history.last_loss, self._origin)
            self._use.count += step.opt is self._use.step.opt
        if not step.again:
            skips = stats.state(_Skips)
            if step.skipped:
                skips.count, skips.origin = skips.count + 1, self._origin or skips.origin
            else:
                skips.count, skips.origin = 0, None

    def _skipping(self) -> Iterator[Fault]:
        for opt, stats in self.history.optimizers.items():
            skips = stats.state(_Skips)
            if skips.count >= _TOO_MANY_SKIPS:
                loss = max(stats.follows, key=stats.follows.__getitem__, default=None)
                locations = [
                    *_locations(skips.origin),
                    FaultLocation(loss.site if loss else None, "backward"),
                    FaultLocation(stats.site, "step", "is skipped"),
                ]
                message = f"the scaler has skipped the last {skips.count} steps of {opt.name}"
                yield Fault("warning", message, _fix(skips.origin), locations, skips.count, opt, loss=loss)


def _use_fault(use: _FirstUse) -> Fault:
    opt, params = use.step.opt, use.step.non_finite
    locations = [
        *_locations(use.origin),
        FaultLocation(use.loss.site if use.loss else None, "backward", f"wrote it into {named(params)}"),
        FaultLocation(use.step.site, "step", "put it into the weights"),
    ]
    message = f"{opt.name} steps on NaN or Inf, first at its step {use.number}"
    return Fault("error", message, _fix(use.origin), locations, use.count, opt, params, use.loss)


def _weights_fault(weights: NonFiniteWeights, step: Site | None) -> Fault:
    opt = weights.opt
    if weights.lost_eps:
        eps, dtype = weights.lost_eps
        fix = f"the eps of {opt.name}, {eps:g}, is 0 in {dtype}, so its step divides by 0: "
        fix += "raise eps to 1e-4, or keep the weights in float32 and use autocast" if eps else "make it positive"
    else:
        fix = f"check the rate and the settings of {opt.name}, its loaded state, and any edit of the weights by hand"
    locations = [
        FaultLocation(step, "step", f"left NaN or Inf in {named(weights.params)}"),
        FaultLocation(opt.made, "optimizer", f"makes {opt.name}"),
    ]
    message = f"the weights that {opt.name} steps became NaN or Inf before any gradient was seen to"
    return Fault("error", message, fix, locations, opt=opt, params=weights.params)


def _locations(origin: NanOrigin | None) -> list[FaultLocation]:
    if origin is None:
        return []
    what = f"the derivative of {origin.operation}" if origin.in_backward else origin.operation
    return [FaultLocation(origin.site, "operation", f"{what} made it")]


def _fix(origin: NanOrigin | None) -> str:
    if origin is None:
        return "check the gradient's norm before the step, and skip the step if it is not finite"
    if origin.operation is None:
        return "the loss itself was not finite: check the batch for NaN, and whether training has diverged"
    if "softmax" in origin.operation:
        return f"leave one position unmasked in each row of {origin.operation}, or mask with a large finite number"
    return (
        f"keep the input of {origin.operation} away from where it is undefined or overflows: "
        "clamp it or add an epsilon, before any masking"
    )
