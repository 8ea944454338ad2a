"""A term of the loss was computed from trained parameters and gives them no gradient."""

from collections.abc import Iterator

from gradtight.audit.cuts import describe, remedy
from gradtight.audit.events import Param, Params, StopGradient, Term
from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import History, Loss, Opts


def check(history: History) -> Iterator[Fault]:
    for loss in history.losses.values():
        served = frozenset(loss.used + loss.read)
        # What is cut off to be a live term's target may also make a constant, as its entropy is in a KL divergence.
        reported = {cut for _, cut, live in loss.terms if not live.isdisjoint(served)}
        for repeat in loss.terms.values():
            term = repeat.example
            # A constant that stays in proportion to a live term is that term with its other side detached: the
            # codebook loss of a VQ-VAE whose codebook is frozen.
            if term.ratios:
                continue
            steady = repeat.count >= 2 and 5 * repeat.count >= 4 * (loss.sums[term.site] - repeat.since)
            dead = _dead(history, term, served) if steady and not (term.open_ended and loss.tapped) else {}
            if news := {cut: params for cut, params in dead.items() if cut not in reported}:
                yield _fault(history, loss, term, news, repeat.count)
                reported.update(dead)
        if not served and loss.traced >= 2 and not loss.tapped:
            yield from _whole(history, loss)


def _dead(history: History, term: Term, served: Opts) -> dict[StopGradient, Params]:
    """The cuts that keep the term from the optimizers which its loss serves, if it helps none of them."""
    mine = {param for opt in served for param in opt.params}
    # Gradient that the program takes by hand, as FSDP does from gathered weights, may well be put to use.
    if not mine.isdisjoint(term.live) or any(history.taken(p) for p in term.live if not p.owners):
        return {}
    dead = {cut: params & mine for cut, params in term.dead.items() if not mine.isdisjoint(params)}
    if term.doubtful:
        # A target or a baseline comes from the same network; a critic's verdict on its output does not.
        others = {param for opt in history.courses.keys() - served for param in opt.params} - mine
        if all(others.isdisjoint(params) for params in (term.live, *term.dead.values())):
            return {}
    return dead


def _whole(history: History, loss: Loss) -> Iterator[Fault]:
    """A term with a backward of its own, all of which falls on networks that other losses train."""
    fed = {opt for other in history.losses.values() for opt in other.feeds}
    if loss.looked or not loss.writes <= fed or not all(opt in loss.lost for opt in loss.writes):
        return
    if any(history.taken(param) or history.by_hand(param) for param in history.orphans.get(loss, ())):
        return
    cut_off = frozenset(opt for opt in fed - loss.writes if 2 * history.course(opt).preceded[loss] >= loss.count)
    term = Term(loss.made or loss.site, frozenset(), {c: frozenset(p) for c, p in loss.cuts.items()})
    if dead := _dead(history, term, cut_off):
        yield _fault(history, loss, term, dead, loss.traced)


def _fault(history: History, loss: Loss, term: Term, dead: dict[StopGradient, Params], count: int) -> Fault:
    # Of several cuts, the last is nearest to the loss: the earlier ones made the term's inputs.
    cut = max(reversed(dead), key=lambda cut: cut.how == "autograd.grad")
    params: frozenset[Param] = dead[cut]
    opt = next(opt for opt in history.courses if not params.isdisjoint(opt.params))
    return Fault(
        "dead-term",
        "error",
        f"a term of {loss.label} is computed from {named(params)} but gives it no gradient "
        + times(count, loss.sums[term.site] or loss.traced, "traced passes"),
        remedy(cut),
        [
            Spot(cut.site, "cut", describe(cut)),
            Spot(term.site, "term", f"adds the term, which changes nothing for {opt.name}"),
            Spot(loss.site, "backward"),
        ],
        count,
        opt,
        params,
        loss,
        frozenset(dead),
    )
