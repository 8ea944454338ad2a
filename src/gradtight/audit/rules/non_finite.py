"""A step uses NaN or Inf, or makes it."""

from collections.abc import Iterator

from gradtight.audit.events import NanOrigin, NonFiniteWeights
from gradtight.audit.faults import Fault, Spot, named
from gradtight.audit.ledger.history import History

# A scaler halves its scale at each skip, so this many in a row are not its search for the right one.
_SKIPS = 20


def check(history: History) -> Iterator[Fault]:
    if history.ruin:
        yield _ruined(history, history.ruin)
        return
    cases = [(course.non_finite, opt) for opt, course in history.courses.items() if course.non_finite]
    if cases:  # once one network's weights are NaN, the others' follow
        case, opt = min(cases, key=lambda pair: pair[0].order)
        backward = Spot(case.loss.site if case.loss else None, "backward", f"wrote it into {named(case.params)}")
        yield Fault(
            "non-finite",
            "error",
            f"{opt.name} steps on NaN or Inf, first at its step {case.step + 1}",
            _fix(case.culprit),
            [_spot(case.culprit), backward, Spot(case.site, "step", "put it into the weights")],
            case.count,
            opt,
            case.params,
            case.loss,
        )
        return
    for opt, course in history.courses.items():
        if course.skipped_in_a_row >= _SKIPS:
            loss = max(course.follows, key=course.follows.__getitem__, default=None)
            yield Fault(
                "non-finite",
                "warning",
                f"the scaler has skipped the last {course.skipped_in_a_row} steps of {opt.name}",
                _fix(course.culprit),
                [
                    _spot(course.culprit),
                    Spot(loss.site if loss else None, "backward"),
                    Spot(course.site, "step", "is skipped"),
                ],
                course.skipped_in_a_row,
                opt,
                loss=loss,
            )


def _ruined(history: History, ruin: NonFiniteWeights) -> Fault:
    opt = ruin.opt
    if ruin.lost_eps:
        eps, dtype = ruin.lost_eps
        fix = f"the eps of {opt.name}, {eps:g}, is 0 in {dtype}, so its step divides by 0: "
        fix += "raise eps to 1e-4, or keep the weights in float32 and use autocast" if eps else "make it positive"
    else:
        fix = f"check the rate and the settings of {opt.name}, its loaded state, and any edit of the weights by hand"
    spots = [
        Spot(history.course(opt).site, "step", f"left NaN or Inf in {named(ruin.params)}"),
        Spot(opt.made, "optimizer", f"makes {opt.name}"),
    ]
    message = f"the weights that {opt.name} steps became NaN or Inf before any gradient was seen to"
    return Fault("non-finite", "error", message, fix, spots, opt=opt, params=ruin.params)


def _spot(culprit: NanOrigin | None) -> Spot:
    if culprit is None:
        return Spot(None, "operation")
    what = f"the derivative of {culprit.operation}" if culprit.in_backward else culprit.operation
    return Spot(culprit.site, "operation", f"{what} made it")


def _fix(culprit: NanOrigin | None) -> str:
    if culprit is None:
        return "check the gradient's norm before the step, and skip the step if it is not finite"
    if culprit.operation is None:
        return "the loss itself was not finite: check the batch for NaN, and whether training has diverged"
    if "softmax" in culprit.operation:
        return f"leave one position unmasked in each row of {culprit.operation}, or mask with a large finite number"
    return (
        f"keep the input of {culprit.operation} away from where it is undefined or overflows: "
        "clamp it or add an epsilon, before any masking"
    )
