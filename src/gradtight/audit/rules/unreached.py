"""An optimizer steps while its trainable parameters get no gradient."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradtight.audit.cuts import describe, remedy
from gradtight.audit.events import Opt, Param, StopGradient
from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import Course, History, Loss
from gradtight.audit.record import Severity

_FEWEST = 2


class _Cause(NamedTuple):
    kind: Literal["cut", "dropped", "unused"]
    cut: StopGradient | None = None


def check(history: History) -> Iterator[Fault]:
    trained = {param for course in history.courses.values() for param in course.trained}
    for opt, course in history.courses.items():
        if course.steps < _FEWEST:
            continue
        losses = _losses(history, opt, course)
        loss = losses[0] if losses else None
        causes: dict[_Cause, set[Param]] = defaultdict(set)
        for param in _starved(history, course, trained):
            # A loss on a network's derivative does not depend on its last bias.
            if not any(param in loss.differentiated for loss in losses):
                causes[_cause(param, course, losses)].add(param)
        for cause, params in causes.items():
            severity = _severity(history, course, cause, params)
            if severity != "note" or cause.cut or params.isdisjoint(trained):
                yield _fault(history, opt, course, cause, params, loss, severity)
        yield from _flat(history, opt, course, losses)
        if loss and not course.trainable and _in_vain(course):
            yield _frozen(opt, course, loss)


def _starved(history: History, course: Course, trained: set[Param]) -> Iterator[Param]:
    for param, idle in course.idle.items():
        if history.by_hand(param) or param not in course.trainable:
            continue
        if param in course.trained:  # experts and learned initial states rest for a while, and return
            if idle.steps >= max(3 if _in_vain(course) else 8, 4 * course.longest_idle[param]):
                yield param
        elif idle.steps >= _FEWEST and param not in trained:
            yield param


def _in_vain(course: Course) -> bool:
    """It keeps stepping on nothing, after a backward that serves no other optimizer either."""
    loss = course.last_loss
    return course.empty_in_a_row > _FEWEST and loss is not None and not (loss.used or loss.read)


def _losses(history: History, opt: Opt, course: Course) -> list[Loss]:
    """Those that it steps on, or else follows; the latest to appear first."""
    fed = [loss for loss in history.losses.values() if opt in loss.feeds]
    before = [*filter(None, [course.last_loss]), *(loss for loss, _ in course.follows.most_common(2))]
    before += [loss for loss in course.preceded if not loss.used]
    return [*before, *fed[::-1]] if course.empty_in_a_row or not fed else fed[::-1]


def _cause(param: Param, course: Course, losses: list[Loss]) -> _Cause:
    idle = course.idle[param]
    if idle.ran < _FEWEST or 2 * idle.ran < idle.traced:
        return _Cause("unused")
    cut = next((cut for loss in losses for cut, params in loss.cuts.items() if param in params), None)
    return _Cause("cut", cut) if cut else _Cause("dropped")


def _severity(history: History, course: Course, cause: _Cause, params: set[Param]) -> Severity:
    if course.empty_in_a_row >= _FEWEST and course.idle.keys() >= course.trainable:
        # A network whose turn is over, or has not come, is not run at all.
        waiting = cause.kind == "unused" and (course.trained or not history.complete) and not _in_vain(course)
        return "note" if waiting else "error"
    # A part that has trained and no longer does belongs to an earlier stage or task, as often as not.
    if cause.kind == "unused" or params <= course.trained:
        return "note"
    if cause.cut:
        # A teacher, a target or a pretrained backbone, held still in a way that leaves requires_grad on.
        held = all(param.evaluating or param.origin == "given" for param in params)
        return "note" if held and cause.cut.how in ("no_grad", "sample", "detach", "data") else "error"
    uses = [history.uses[param] for param in params if param in history.uses]
    if all(use.site.in_library for use in uses):  # a library's model computes outputs that few callers want
        return "note"
    # The last block of a stack often has an output that only the blocks before it need.
    trained_at = {history.uses[param].site for param in course.trained if param in history.uses}
    return "note" if all(use.site in trained_at and not use.returned for use in uses) else "warning"


def _fault(
    history: History,
    opt: Opt,
    course: Course,
    cause: _Cause,
    params: set[Param],
    loss: Loss | None,
    severity: Severity,
) -> Fault:
    count = max(course.idle[param].steps for param in params)
    use = next((history.uses[p] for p in opt.params if p in params and p in history.uses), None)
    forward = Spot(use.site if use else None, "forward", f"runs {named(params)}")
    if cause.cut:
        first, fix = Spot(cause.cut.site, "cut", describe(cause.cut)), remedy(cause.cut)
    elif cause.kind == "dropped":
        first = forward._replace(note=f"runs {named(params)}, but the result never reaches the loss")
        fix = "use that result in the loss; if it is not meant to train, freeze it"
    else:
        first = Spot(opt.made, "definition", f"gave them to {opt.name}, but no forward was seen to use them")
        fix = f"check that {opt.name} has the parameters of the network that runs; freeze any that are spare"
    spots = [first, Spot(loss.site if loss else None, "backward", "does not reach them"), Spot(course.site, "step")]
    return Fault(
        "unreached",
        severity,
        f"{opt.name} steps, but no gradient reaches {named(params)} {times(count, course.steps)}",
        fix,
        [*spots, forward] if cause.cut else spots,
        count,
        opt,
        params,
        loss,
        frozenset(filter(None, [cause.cut])),
    )


def _flat(history: History, opt: Opt, course: Course, losses: list[Loss]) -> Iterator[Fault]:
    """The gradient is there, but is zero for ever."""
    done = {param for loss in losses for param in loss.unblocked}
    for loss in losses:
        for cut, blocked in loss.flat.items():
            if params := blocked.intersection(opt.params) - done:
                done |= params
                yield Fault(
                    "unreached",
                    "error",
                    f"{opt.name} steps, but the gradient of {named(params)} is always zero",
                    remedy(cut),
                    [
                        Spot(cut.site, "cut", f"the derivative of {cut.how} is zero everywhere"),
                        Spot(loss.site, "backward"),
                        Spot(course.site, "step"),
                    ],
                    course.steps,
                    opt,
                    params,
                    loss,
                )


def _frozen(opt: Opt, course: Course, loss: Loss) -> Fault:
    cut = next((c for c, params in loss.cuts.items() if not params.isdisjoint(opt.params)), None)
    return Fault(
        "unreached",
        "error",
        f"{opt.name} steps, but all its parameters are frozen {times(course.empty_in_a_row, course.steps)}",
        f"call requires_grad_(True) on {named(opt.params)} before {loss.label} is computed",
        [
            Spot(course.site, "step", "has nothing to step on"),
            Spot(loss.site, "backward", "serves no other optimizer either"),
            Spot(cut.site if cut else None, "cut", describe(cut) if cut else ""),
        ],
        course.empty_in_a_row,
        opt,
        opt.params,
        loss,
    )
