"""What each gradient was multiplied and divided by before it was clipped or stepped on."""

import math
from dataclasses import dataclass, field

from gradtight.audit.events import Clip, Opt, OptimizerStep, Rescale, ScaleRead, Unscale
from gradtight.audit.ledger.changes import Forgotten, GradientClipped, GradientUsed, GradientWritten
from gradtight.audit.ledger.contributions import Contribution
from gradtight.audit.ledger.history import LossHistory
from gradtight.audit.ledger.ledger import Ledger
from gradtight.probe.sites import Site

# A factor is measured on gradients that may have 16 bits.
_ROUNDING = 1e-3
# A larger factor by hand may be the program's own loss scaling.
_LARGEST_PLAIN_FACTOR = 2


@dataclass(unsafe_hash=True, slots=True)
class _Scaling:
    """Of one contribution."""

    scales: frozenset[float] = frozenset()
    """The AMP scales that it was computed at; empty if unknown."""
    divided: float = 1.0
    unscales: tuple[Site, ...] = field(default=(), compare=False)
    """The last three."""
    scale_read: bool = field(default=False, compare=False)


@dataclass
class Misscaled:
    """All the clips or steps from one place on one loss's gradient that was too large, or else too small."""

    opt: Opt
    loss: LossHistory
    site: Site
    scale: float
    factor: float
    """The gradient over what it should have been."""
    unscales: tuple[Site, ...]
    limit: float | None
    """A clip's, when the factor was as above; None for a step."""
    count: int = 0
    scale_read: bool = False
    """The program has asked for the scale between the backward and the clip."""
    limit_follows: bool | None = None
    """Whether the limit has moved with the scale; None while the scale has stood still."""

    @property
    def at_clip(self) -> bool:
        return self.limit is not None


class Scales:
    def __init__(self, ledger: Ledger) -> None:
        self.misscaled: dict[object, Misscaled] = {}
        self.ever_read = False
        """The program has asked for the scale somewhere."""
        self._ledger = ledger
        ledger.subscribe(GradientWritten, self._written)
        ledger.subscribe(Unscale, self._unscaled)
        ledger.subscribe(Rescale, self._rescaled)
        ledger.subscribe(ScaleRead, self._scale_read)
        ledger.subscribe(GradientClipped, self._clipped)
        ledger.subscribe(GradientUsed, self._used)
        ledger.subscribe(Forgotten, self._forget)

    def _written(self, event: GradientWritten) -> None:
        for contribution in event.contributions:
            # Gradient that no optimizer has would otherwise pile up in one contribution for each scale.
            contribution.state(_Scaling).scales = event.backward.scales if contribution.owners else frozenset()

    def _unscaled(self, event: Unscale) -> None:
        for contribution in self._ledger.contributions_to(event.params):
            if not contribution.used_by and (scaling := _scaling(contribution)):
                scaling.divided *= event.scale
                scaling.unscales = (*scaling.unscales[-2:], event.site)

    def _rescaled(self, event: Rescale) -> None:
        """By hand. A division by the length of a window leaves the scale alone; anything that may be more voids it."""
        for scaling in filter(None, map(_scaling, self._ledger.contributions_to(event.params))):
            before = max(scaling.scales, default=1.0) / scaling.divided
            after = before * event.factor
            if before != 1 and math.isclose(after, 1, rel_tol=_ROUNDING):
                scaling.divided *= before
            # What undoes more than half of the scale's digits may be an unscaling and a window's length in one.
            elif event.factor > _LARGEST_PLAIN_FACTOR or abs(math.log(after)) < abs(math.log(before)) / 2:
                scaling.scales = frozenset()

    def _scale_read(self, _: ScaleRead) -> None:
        self.ever_read = True
        for scaling in filter(None, map(_scaling, self._ledger.contributions)):
            scaling.scale_read = True

    def _clipped(self, event: GradientClipped) -> None:
        for contribution in event.contributions:
            for opt in contribution.owners:
                self._check(contribution, opt, event.clip)

    def _used(self, event: GradientUsed) -> None:
        for contribution in event.contributions:
            self._check(contribution, event.step.opt, event.step)

    def _check(self, contribution: Contribution, opt: Opt, use: OptimizerStep | Clip) -> None:
        loss, scaling = contribution.loss, _scaling(contribution)
        if contribution.used_by or not (loss and scaling):
            return
        grad_scale, limit = (1.0, use.limit) if isinstance(use, Clip) else (use.grad_scale, None)
        for scale in scaling.scales:
            factor = scale / scaling.divided / grad_scale
            if math.isclose(factor, 1, rel_tol=_ROUNDING):
                continue
            key = opt, loss, use.site, factor > 1
            case = self.misscaled.get(key) or self._ledger.history.add_pattern(
                self.misscaled, key, Misscaled(opt, loss, use.site, scale, factor, scaling.unscales, limit)
            )
            case.count += 1
            case.scale_read |= scaling.scale_read
            if factor != case.factor and not (isinstance(use, Clip) and use.limit_unknown):
                case.limit_follows = limit != case.limit
            return

    def _forget(self, event: Forgotten) -> None:
        self.misscaled = {key: case for key, case in self.misscaled.items() if case.opt is not event.thing}


def _scaling(contribution: Contribution) -> _Scaling | None:
    """None for gradient that no backward was seen to put there."""
    return contribution.states.get(_Scaling)
