"""An optimizer keeps getting gradient and never steps."""

from collections.abc import Iterator

from gradtight.audit.events import Opt
from gradtight.audit.faults import Fault, Spot, named
from gradtight.audit.ledger.history import Course, History, Loss, Mix
from gradtight.audit.record import Severity

_FEWEST = 3


def check(history: History) -> Iterator[Fault]:
    for opt, course in history.courses.items():
        losses = [
            loss
            for loss, count in course.waiting.items()
            if count >= _FEWEST and (opt in loss.nonzero or not loss.measured) and not (loss.read[opt] or loss.kept)
        ]
        if not losses or _trained_otherwise(history, opt, course):
            continue
        loss = min(losses, key=lambda loss: len(loss.feeds - {opt}))
        if severity := (_stopped if course.steps else _never)(history, opt, course, loss):
            yield _fault(opt, course, loss, severity, _in_its_place(history, loss))


def _trained_otherwise(history: History, opt: Opt, course: Course) -> bool:
    """By another optimizer of the same parameters, by hand, or by a step that was compiled."""
    params = set(opt.params)
    others = (c for other, c in history.courses.items() if other is not opt and c.last_step > course.last_step)
    moving = sum(history.moved[param] > 1 for param in params)
    return 2 * moving >= len(params) or any(not params.isdisjoint(c.trained) for c in others)


def _never(history: History, opt: Opt, course: Course, loss: Loss) -> Severity | None:
    if (loss.tapped or loss.looked) and not loss.feeds and not (course.clears or history.steps):
        return None
    if not loss.feeds:
        # With no step at all, a run that was cut short may still be inside its first window.
        return "error" if history.steps >= _FEWEST or course.clears >= _FEWEST or history.complete else "note"
    # A loss that serves another optimizer may pass through a finished network, or one whose turn has not come.
    finished = all(param.evaluating or param.origin == "given" for param in opt.params)
    return "warning" if history.complete and (course.clears >= _FEWEST or not finished) else "note"


def _stopped(history: History, opt: Opt, course: Course, loss: Loss) -> Severity | None:
    long = course.waiting[loss] >= max(8, 4 * course.longest_wait)
    its_own = loss.used[opt] and set(loss.used) == {opt}
    return "warning" if long and its_own and history.steps - course.last_step >= _FEWEST else None


def _in_its_place(history: History, loss: Loss) -> Mix | None:
    """Another optimizer's step that follows this loss and has nothing new to step on, as a copied line makes."""
    idle = (mix for mix in history.mixes.values() if all(part.state == "stale" for part in mix.params))
    return next((mix for mix in idle if _FEWEST <= mix.count <= history.course(mix.opt).follows[loss]), None)


def _fault(opt: Opt, course: Course, loss: Loss, severity: Severity, wrong: Mix | None) -> Fault:
    count = course.waiting[loss]
    call = f"scaler.step({opt.name})" if loss.scaled else f"{opt.name}.step()"
    place = f"in place of line {wrong.site.line.number}" if wrong else f"after line {loss.site.line.number}"
    what = f"has not stepped since its step {course.steps}" if course.steps else "never steps"
    return Fault(
        "never-stepped",
        severity,
        f"{opt.name} {what}, though {loss.label} gave it gradient {count} times",
        f"call {call} {place}; if {named(opt.params)} is not meant to train, freeze it",
        [
            Spot(loss.site, "backward", f"wrote into {named(opt.params)}"),
            *([Spot(wrong.site, "step", f"steps {wrong.opt.name} again instead")] if wrong else []),
            Spot(opt.made, "definition", f"made {opt.name}"),
            Spot(course.site, "step", "is no longer reached"),
        ],
        count,
        opt,
        opt.params,
        loss,
    )
