"""A step uses gradient from a backward that was meant for another optimizer."""

from collections.abc import Iterator
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.history import History, Loss, Mix, Opts, Part
from gradtight.probe.events import Opt
from gradtight.probe.sites import Site

# Two players' gradients on the generator are opposite; two tasks' are not.
_OPPOSITE = -0.9


class _Leak(NamedTuple):
    opt: Opt
    foreign: Loss
    meant_for: Opt | None
    """None where the backward was run for an input's gradient."""
    downstream: bool
    """It lands on a network that the loss only passes through."""


def check(history: History) -> Iterator[Fault]:
    found: dict[object, tuple[_Leak, list[tuple[Mix, Part, Loss]]]] = {}
    for mix in history.mixes.values():
        flagged = set()
        for part, own in permutations(mix.params, 2):
            if part in flagged or own.state != "fresh" or part.state == "stale":
                continue
            if part.loss and own.loss and part.loss is not own.loss and (leak := _leak(history, mix, part, own.loss)):
                flagged.add(part)
                # An inner loop may make its optimizer anew each time, and with it a new loss at the same line.
                key = mix.opt, part.loss.site, leak.downstream
                found.setdefault(key, (leak, []))[1].append((mix, part, own.loss))
    for leak, cases in found.values():
        shares = [share for mix, part, _ in cases for share in mix.shares.get(part, [])]
        # A term with a weight of 0, as in a warm-up, leaks nothing.
        if not shares or max(shares) > 0:
            yield _fault(history, leak, cases, shares)


def _leak(history: History, mix: Mix, part: Part, own: Loss) -> _Leak | None:
    opt, foreign = mix.opt, part.loss
    assert foreign
    if part.state == "second-hand":
        others = [other for other in foreign.used if other is not opt and not own.used[other]]
        return _Leak(opt, foreign, others[0], downstream=False) if others else None
    if foreign.for_input and not own.for_input and foreign.feeds == {opt} and own.on_data:
        return _Leak(opt, foreign, None, downstream=True)
    readings = [(foreign.feeds, own.feeds)]
    # Where nobody clears, each optimizer steps on everything; then it tells who steps straight after a loss.
    if (first := _at_once(foreign)) and opt in (second := _at_once(own)) and first.isdisjoint(second):
        readings.append((first | {opt}, second))
    for feeds, own_feeds in readings:
        for other in sorted(feeds - own_feeds - {opt}, key=lambda other: other.name):
            if (other, opt) in foreign.order and _is_own_business(own, opt, other, own_feeds - feeds):
                return _Leak(opt, foreign, other, downstream=True)
            if own_feeds <= feeds and own.passes_through(other) and not _shares_parameters(opt, other):
                return _Leak(opt, foreign, other, downstream=False)
    return _alongside(history, opt, foreign, own) or _opposed(mix, foreign, own)


def _alongside(history: History, opt: Opt, foreign: Loss, own: Loss) -> _Leak | None:
    """The only loss of another network uses this one's output, which is there for a loss of its own: a baseline."""
    if own.feeds != {opt} or not (own.site in foreign.shares or foreign.site in own.shares):
        return None
    for other in foreign.feeds - {opt}:
        only = all(loss.site is foreign.site for loss in history.losses.values() if other in loss.feeds)
        if only and {opt, other} in foreign.meetings and (opt, other) not in foreign.order:
            return _Leak(opt, foreign, other, downstream=False)
    return None


def _at_once(loss: Loss) -> Opts:
    return frozenset(opt for opt, count in loss.used_at_once.items() if 2 * count >= loss.count)


def _is_own_business(own: Loss, opt: Opt, other: Opt, also_fed: Opts) -> bool:
    """The receiver's loss is neither a regulariser, nor a second branch into a shared head."""
    from_other = any(not params.isdisjoint(other.params) for params in own.cuts.values())
    return (own.on_data or from_other) and not any((branch, opt) in own.order for branch in also_fed)


def _shares_parameters(first: Opt, second: Opt) -> bool:
    return not set(first.params).isdisjoint(second.params)


def _opposed(mix: Mix, foreign: Loss, own: Loss) -> _Leak | None:
    """Both losses feed both networks, and cancel in the first: nothing but the gradients tells."""
    if len(mix.cosines) < 3 or fmean(mix.cosines) > _OPPOSITE or foreign.feeds != own.feeds:
        return None
    judges = [b for a, b in foreign.order & own.order if a is mix.opt and b in foreign.feeds]

    def effort(loss: Loss) -> float:  # the judge's loss runs it on real data too
        return loss.work.get(frozenset(judges[:1]), 0.0)

    return _Leak(mix.opt, foreign, judges[0], downstream=False) if judges and effort(foreign) > effort(own) else None


def _fault(history: History, leak: _Leak, cases: list[tuple[Mix, Part, Loss]], shares: list[float]) -> Fault:
    opt, foreign, other, downstream = leak
    mix, part, own = max(cases, key=lambda case: case[0].count)
    count = sum(case[0].count for case in cases)
    params = mix.params[part]
    course = history.course(opt)
    way = "on its way to" if downstream else "as well as"
    goal = (named(set(other.params) - params) or other.name) if other else "an input"
    # Once is what a change of stage leaves behind. One backward may serve both an attack and the training.
    doubt = (count == 1 and course.steps > 2) or (other is None and foreign.count < 1.5 * own.count)
    # Clearing helps only if the foreign gradient comes first, and nothing is being accumulated.
    first = next(iter(mix.params)) == part and own.count <= course.steps + 1
    share = f": {fmean(shares):.0%} of this gradient, by norm" if shares else ""
    spots = [
        Spot(
            foreign.site,
            "backward",
            f"wrote into {named(params)} {way} {goal}",
        ),
        Spot(mix.site, "step", f"used it{share}"),
        Spot(course.cleared, "clear", f"clears {opt.name}, but not in between"),
    ]
    if foreign.site.in_library and foreign.made:
        spots.append(Spot(foreign.made, "forward", "computes that loss"))
    return Fault(
        "leak",
        "note" if doubt else "error",
        f"{opt.name} steps on gradient from {foreign.label}, which is meant for {other.name if other else goal} "
        + times(count, course.steps),
        _fix(leak, own, mix.site, first) + ", or use gradtight.Updater",
        spots,
        count,
        opt,
        params,
        foreign,
    )


def _fix(leak: _Leak, own: Loss, step: Site, first: bool) -> str:
    opt, foreign, other, downstream = leak
    if downstream and first and own.site.line != step.line:
        return f"call {opt.name}.zero_grad() before line {own.site.line.number}"
    if downstream:
        return f"freeze {named(opt.params)} with requires_grad_(False) while {foreign.label} is computed"
    if other and ((opt, other) in foreign.order or {opt, other} in foreign.meetings):
        return f"detach the output of {named(opt.params)} where {foreign.label} is computed"
    return f"limit the backward at line {foreign.site.line.number} with inputs=, or clear {opt.name} after it"
