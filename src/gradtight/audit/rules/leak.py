"""A step uses gradient from a backward that was meant for another optimizer."""

from collections.abc import Iterable, Iterator
from itertools import permutations
from statistics import fmean
from typing import NamedTuple

from gradtight.audit.events import Opt, Param
from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.intent import Stray, stray
from gradtight.audit.ledger.history import History, Loss, Mix, Part
from gradtight.audit.record import Severity


class _Case(NamedTuple):
    mix: Mix
    part: Part
    foreign: Loss
    own: Loss
    stray: Stray


def check(history: History) -> Iterator[Fault]:
    yield from _between_backwards(history)
    for loss in history.losses.values():
        for first, second in sorted(loss.order, key=lambda pair: [opt.number for opt in pair]):
            if first in loss.feeds and loss.count > 1:
                yield from _within_one_backward(history, loss, first, second)
                yield from _within_one_optimizer(history, loss, first, second)


def _between_backwards(history: History) -> Iterator[Fault]:
    # An inner loop may make its optimizer anew each time, and with it a new loss at the same line.
    found: dict[object, dict[Mix, _Case]] = {}
    for mix in history.mixes.values():
        for part, own in permutations(mix.params, 2):
            if part.loss and own.loss and (verdict := stray(history, mix, part, own)):
                cases = found.setdefault((mix.opt, part.loss.site, verdict.downstream), {})
                cases.setdefault(mix, _Case(mix, part, part.loss, own.loss, verdict))
    for cases in found.values():
        shares = [share for case in cases.values() for share in case.mix.shares.get(case.part, [])]
        # A term with a weight of 0, as in a warm-up, leaks nothing.
        if not shares or max(shares) > 0:
            case = max(cases.values(), key=lambda case: case.mix.count)
            yield _fault(history, case, sum(mix.count for mix in cases), shares)


def _fault(history: History, case: _Case, count: int, shares: list[float]) -> Fault:
    mix, part, foreign, own, (other, downstream, _) = case
    opt, params, course = mix.opt, mix.params[part], history.course(mix.opt)
    way = "on its way to" if downstream else "as well as"
    goal = (named(set(other.params) - params) or other.name) if other else "an input"
    share = f": {fmean(shares):.0%} of this gradient, by norm" if shares else ""
    spots = [
        Spot(foreign.site, "backward", f"wrote into {named(params)} {way} {goal}"),
        Spot(mix.site, "step", f"used it{share}"),
        Spot(course.cleared, "clear", f"clears {opt.name}, but not in between"),
        Spot(foreign.made if foreign.site.in_library else None, "forward", "computes that loss"),
    ]
    # A single leak is usually the last generator step of a warm-up, so it is only a note. One backward may serve both
    # an attack and the training.
    doubt = (count == 1 and course.steps > 2) or (other is None and foreign.count < 1.5 * own.count)
    message = f"{opt.name} steps on gradient from {foreign.label}, which is meant for {other.name if other else goal}"
    fix = _fix(case, course.steps) + ", or use gradtight.Updater"
    severity: Severity = "note" if doubt or case.stray.doubtful else "error"
    return Fault("leak", severity, f"{message} {times(count, course.steps)}", fix, spots, count, opt, params, foreign)


def _fix(case: _Case, steps: int) -> str:
    mix, part, foreign, own, (other, downstream, _) = case
    opt, order = mix.opt, [ingredient.loss for ingredient in mix.params]
    # Clearing helps only if the foreign gradient comes first, and nothing is being accumulated.
    if order.index(part.loss) < order.index(own) and own.count <= steps + 1 and own.site.line != mix.site.line:
        return f"call {opt.name}.zero_grad() before line {own.site.line.number}"
    # A receiver that also lies upstream, as a shared encoder does, may have run before any freezing.
    if downstream and (opt, other) not in foreign.order:
        return f"freeze {named(opt.params)} with requires_grad_(False) while {foreign.label} is computed"
    if other and not downstream and ((opt, other) in foreign.order or {opt, other} in foreign.meetings):
        return f"detach the output of {named(opt.params)} where {foreign.label} is computed"
    goal = f"the parameters of {other.name}" if other else "that input"
    return f"limit the backward at line {foreign.site.line.number} to {goal} with inputs="


def _severity(history: History, params: Iterable[Param]) -> Severity:
    """A judge also runs on real data. A head that only ever sees features may rightly train on both losses."""
    losses = [loss for loss in history.losses.values() if loss.traced > 1]
    judges = any(2 * loss.first_layers[param] > loss.traced for loss in losses for param in params)
    return "warning" if judges else "note"


def _within_one_backward(history: History, loss: Loss, first: Opt, second: Opt) -> Iterator[Fault]:
    """The same weights judge the first network's output twice: detached in their own term, and attached."""
    if second not in loss.feeds:
        return
    for (_, cut, live), repeat in loss.terms.items():
        params = repeat.example.live & loss.after.get(first, set())
        detached = cut.how == "detach" and not repeat.example.dead[cut].isdisjoint(first.params)
        if live == {second} and params and repeat.count > 1 and detached:
            spots = [
                Spot(loss.site, "backward", f"sends both terms into {named(params)}"),
                Spot(history.course(second).site, "step", "used both"),
                Spot(cut.site, "cut", f"keeps {second.name}'s term from {first.name}, but not the reverse"),
            ]
            message = f"{second.name} steps on the term of {loss.label} that is meant for {first.name}"
            fix = f"freeze {named(params)} while that term is computed, or use gradtight.minimize"
            yield Fault(
                "leak", _severity(history, params), message, fix, spots, loss.used[second], second, params, loss
            )
            return


def _within_one_optimizer(history: History, loss: Loss, outer: Opt, inner: Opt) -> Iterator[Fault]:
    """An optimizer holds the whole of a network that its loss only passes through, and that has its own."""
    params: set[Param] = set(inner.params)
    has_own = any(other.feeds == {inner} and other.on_data and other.count > 1 for other in history.losses.values())
    alternating = history.course(inner).last_step > history.course(outer).first_step
    alternating &= history.course(outer).last_step > history.course(inner).first_step
    # In InfoGAN's third optimizer, the network upstream has an optimizer of its own as well.
    others = (opt for opt, course in history.courses.items() if course.steps and opt not in (outer, inner))
    sole = all(params.issuperset(set(opt.params) & set(outer.params)) for opt in others)
    if params < set(outer.params) and sole and has_own and alternating and inner not in loss.feeds:
        spots = [
            Spot(outer.made, "optimizer", f"gives {named(params)} to {outer.name} too"),
            Spot(loss.site, "backward", "passes through it"),
            Spot(history.course(outer).site, "step", "moves it"),
        ]
        message = f"{outer.name} also steps {named(params)}, which {inner.name} trains on another loss"
        fix = f"give {outer.name} only {named(set(outer.params) - params)}"
        yield Fault("leak", _severity(history, params), message, fix, spots, loss.used[outer], outer, params, loss)
