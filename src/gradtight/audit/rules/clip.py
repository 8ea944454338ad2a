"""Clipping that cannot work: too early, too late, over nothing, or over another optimizer's gradient."""

from collections import defaultdict
from collections.abc import Iterator

from gradtight.audit.events import Opt, Param
from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import Clipping, History, Opts
from gradtight.audit.record import Severity
from gradtight.probe.sites import Site

_FEWEST = 2


def check(history: History) -> Iterator[Fault]:
    by_place: dict[tuple[Site, Opts], list[Clipping]] = defaultdict(list)
    for clipping in history.clippings.values():
        by_place[clipping.site, clipping.given].append(clipping)
    for clippings in by_place.values():
        served = sum(max(clipping.served.values(), default=0) for clipping in clippings)
        # One that works now and then belongs to an optimizer that steps now and then.
        useless = served <= 1 and sum(clipping.count for clipping in clippings) > 2 * served
        for clipping in sorted(clippings, key=lambda clipping: -clipping.count):
            fault = _useless(history, clipping) if useless else None
            if fault := fault or _early(history, clipping) or _foreign(history, clipping):
                yield fault
                break


def _useless(history: History, clipping: Clipping) -> Fault | None:
    for opt, count in clipping.late.most_common(1):
        if count >= max(_FEWEST, *clipping.missed.values(), 0):
            fix = f"move the clip before {opt.name}.step()"
            return _fault(history, clipping, opt, count, "is clipped after its step has used it", "too late", fix)
    for opt, count in clipping.missed.most_common(1):
        if count < _FEWEST or clipping.early or _taken_by_hand(history, clipping):
            return None
        if opt in clipping.given:
            remark, fix = "runs before there is a gradient", "move the clip between the backward and the step"
        elif clipping.params:
            remark, fix = f"covers {named(clipping.params)} instead", f"clip {named(opt.params)}"
        else:
            remark = "is given no parameters"
            fix = "give the clip a list: an iterator such as parameters() or filter() can be read only once"
        return _fault(history, clipping, opt, count, "is never clipped", remark, fix)
    return None


def _early(history: History, clipping: Clipping) -> Fault | None:
    fix = "clip once, after the last backward before the step"
    for (opt, loss), count in clipping.early.most_common(1):
        if count >= _FEWEST and (loss.on_data or not loss.walked) and opt in loss.feeds:
            fault = _fault(history, clipping, opt, count, "is clipped before it is complete", "too early", fix)
            fault.spots.insert(1, Spot(loss.site, "backward", "adds more afterwards"))
            return fault
    for (opt, loss), count in clipping.partial.most_common(1):
        if count >= _FEWEST:
            what, remark = "is clipped while it is still being accumulated", "shrinks the earlier batches again"
            fault = _fault(history, clipping, opt, count, what, remark, fix, "warning")
            fault.spots.insert(1, Spot(loss.site, "backward", "adds more afterwards"))
            return fault
    return None


def _foreign(history: History, clipping: Clipping) -> Fault | None:
    """A norm over more than the step uses makes that step smaller."""
    if not (clipping.by_norm and clipping.served):
        return None
    opt, count = clipping.served.most_common(1)[0]
    params = clipping.covered.difference(
        _taken_by_hand(history, clipping), *(served.params for served in clipping.served)
    )
    if count < _FEWEST or not params:
        return None
    what = f"is clipped by a norm that includes {named(params)}"
    remark = f"shortened the gradient in {clipping.bit} of {clipping.measured} measured calls"
    severity: Severity = "error" if clipping.bit else "note"
    fault = _fault(history, clipping, opt, count, what, remark, f"clip only {named(opt.params)} here", severity)
    fault.params = params
    return fault


def _taken_by_hand(history: History, clipping: Clipping) -> set[Param]:
    """Such as a model's gradients, which are copied to the master weights that the optimizer has."""
    owned = {param for opt in history.courses for param in opt.params}
    return {param for param in clipping.covered - owned if history.taken(param) or history.by_hand(param)}


def _fault(
    history: History,
    clipping: Clipping,
    opt: Opt,
    count: int,
    what: str,
    remark: str,
    fix: str,
    severity: Severity = "error",
) -> Fault:
    course = history.course(opt)
    spots = [Spot(clipping.site, "clip", remark), Spot(course.site, "step")]
    message = f"the gradient of {opt.name} {what} {times(count, course.steps)}"
    return Fault("clip", severity, message, fix, spots, count, opt, opt.params)
