"""A backward's gradient is cleared before anything uses it."""

from collections.abc import Iterator

from gradtight.audit.events import Opt
from gradtight.audit.faults import Fault, Spot, listed, named, times
from gradtight.audit.ledger.history import History, Losing, Loss
from gradtight.audit.record import Severity


def check(history: History) -> Iterator[Fault]:
    for loss in history.losses.values():
        cases = [
            (severity, opt)
            for opt, losing in _losings(loss).items()
            if (severity := _severity(history, loss, opt, losing))
        ]
        if cases:
            # Where it is lost for several, name the one that it was for: that steps next.
            severity, opt = min(cases, key=lambda c: (c[0] == "note", -history.course(c[1]).follows[loss]))
            yield _fault(history, loss, opt, severity)


def _is_ignored(loss: Loss) -> bool:
    """Its optimizer's steps go round it, as an Updater's go round any gradient that `minimize` did not make."""
    return bool(loss.ignored) and not any(loss.used[opt] for opt in loss.ignored)


def _losings(loss: Loss) -> dict[Opt, Losing]:
    cleared = loss.lost if loss.handed_on else loss.dropped
    return cleared | loss.ignored if _is_ignored(loss) else cleared


def _severity(history: History, loss: Loss, opt: Opt, losing: Losing) -> Severity | None:
    course = history.course(opt)
    if not course.steps or losing.count < 2 or all(map(history.by_hand, opt.params[:1] + opt.params[-1:])):
        return None
    if not _was_meant_for(history, loss, opt):
        return None
    # One line makes several losses where it follows different optimizers' steps.
    twins = [other for other in history.losses.values() if other.site is loss.site and other is not loss]
    steps = losing.steps + sum(_losings(twin)[opt].steps for twin in twins if opt in _losings(twin) and not twin.used)
    # Skipping a bad batch, or dropping an epoch's last partial window, does not precede every step.
    regular = steps >= min(3, max(2, course.steps)) and 5 * steps >= 4 * (losing.last - losing.first + 1)
    return "error" if regular else "note"


def _was_meant_for(history: History, loss: Loss, opt: Opt) -> bool:
    course = history.course(opt)
    # Setting a gradient aside takes a look at it too, which is no use of it.
    ignored = _is_ignored(loss)
    taken = loss.used if ignored else loss.used + loss.read
    measured = bool(loss.looked) and not ignored
    others = [other for other in taken if other is not opt]
    starved = 2 * course.empty > course.steps and 2 * course.follows[loss] > course.steps
    if not others:
        orphans_read = any(map(history.taken, history.orphans.get(loss, ())))
        # An attack or a saliency map wants another tensor's gradient, and a balancer only the norm.
        wanted = loss.tapped or (not taken[opt] and (orphans_read or measured or not loss.traced))
        return starved or not wanted
    if not taken[opt]:  # it only passes through, unless this optimizer has nothing else to step on
        return starved
    # An optimizer that steps less often than the others may drop what comes in between.
    best = max(others, key=taken.__getitem__)
    return taken[best] <= 1.1 * taken[opt] or course.steps >= 0.9 * history.course(best).steps


def _fault(history: History, loss: Loss, opt: Opt, severity: Severity) -> Fault:
    losing, course = _losings(loss)[opt], history.course(opt)
    params = loss.reached.intersection(opt.params) or opt.params
    ignored = _is_ignored(loss) and opt in loss.ignored
    if ignored:
        fix = "add this loss to the one that the step is made from; an Updater steps only on what minimize is given"
    elif loss.used[opt]:
        fix = f"clear the gradients only after {opt.name} steps, so that every backward of a window counts"
    elif others := [
        other.name for other, also in loss.dropped.items() if other is not opt and also.site is losing.site
    ]:
        fix = f"between this backward and the step of {opt.name}, clear only {listed(others)}"
    else:
        fix = f"clear the gradients before the backward at line {loss.site.line.number}, not between it and the step"
    if ignored:
        what = f"is set aside while {opt.name} steps {times(losing.count, course.steps)}"
    else:
        what = f"is cleared before {opt.name} can use it {times(losing.count, loss.count, 'backward passes')}"
    return Fault(
        "lost-grad",
        severity,
        f"gradient from {loss.label} {what}",
        fix,
        [
            Spot(losing.site, "clear", "kept it out of the step" if ignored else "threw it away"),
            Spot(loss.site, "backward", f"wrote into {named(params)}"),
            Spot(course.site, "step", "went without it"),
        ],
        losing.count,
        opt,
        params,
        loss,
    )
