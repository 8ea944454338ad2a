"""The gradient that is clipped or stepped on has a net AMP scale other than 1."""

from collections.abc import Iterator

from gradtight.audit.faults import Fault, Spot, times
from gradtight.audit.ledger.history import History, Loss, Misscaled
from gradtight.audit.ledger.scales import allows_for_scale
from gradtight.probe.sites import Site


def check(history: History) -> Iterator[Fault]:
    reported = set()
    # A step on the wrong scale is the root of a clip on it.
    for case in sorted(history.misscaled.values(), key=lambda case: case.at_clip):
        # Scaled gradient that only passes through is no concern of this optimizer's clip.
        if case.opt not in reported and case.opt in case.loss.used and not allows_for_scale(history, case):
            reported.add(case.opt)
            yield _fault(history, case)
    for loss in history.losses.values():
        if loss.scaled_penalty and loss.scaled_penalty.count >= 2 and loss.feeds:
            yield _penalty(loss, *loss.scaled_penalty.example)


def _fault(history: History, case: Misscaled) -> Fault:
    opt = case.opt
    size = f"{case.factor:,.6g} times too large" if case.factor > 1 else f"{1 / case.factor:,.6g} times too small"
    scaled = f"scaled it by {case.applied:,.6g}" if case.applied != 1 else "was not scaled, or not every term"
    spots = [
        Spot(case.site, "clip" if case.at_clip else "step", f"used it {size}"),
        Spot(case.loss.site, "backward", scaled),
    ]
    spots[1:1] = [Spot(site, "unscale", "divided it by the scale") for site in case.unscales[:1]]
    what = "has its gradient clipped while it is" if case.at_clip else "steps on gradient that is"
    return Fault(
        "loss-scale",
        "error",
        f"{opt.name} {what} {size} {times(case.count, history.course(opt).steps)}",
        _fix(case),
        spots,
        case.count,
        opt,
        opt.params,
        case.loss,
    )


def _fix(case: Misscaled) -> str:
    name = case.opt.name
    if case.applied == 1:
        return "run this backward on scaler.scale(loss), or through the framework's own backward"
    if case.at_clip:
        return f"call scaler.unscale_({name}) before the clip"
    if len(case.unscales) > 1:
        return "unscale once: give scaler.unscale_ and scaler.step the same object, not a wrapper and its inner"
    if case.unscales and case.factor * case.applied == 1:
        return f"the scaler divides by the scale too: call scaler.unscale_({name}) in place of dividing by hand"
    if case.factor == case.applied:
        return f"call scaler.step({name}) in place of {name}.step()"
    return "scale each loss once, and call scaler.update() only after the last step that uses that scale"


def _penalty(loss: Loss, site: Site, scale: float) -> Fault:
    return Fault(
        "loss-scale",
        "error",
        f"a term of {loss.label} is made of a gradient that is still {scale:,.6g} times too large",
        "divide the result of autograd.grad by scaler.get_scale() before using it",
        [Spot(site, "grad", "differentiates a scaled loss"), Spot(loss.made, "term"), Spot(loss.site, "backward")],
        loss.count,
        min(loss.feeds, key=lambda opt: opt.number),
        loss=loss,
    )
