"""Gradient is computed and thrown away."""

from collections.abc import Iterator

from gradtight.audit.faults import Fault, Spot, named
from gradtight.audit.ledger.history import History

_WORTH_SAYING = 0.05


def check(history: History) -> Iterator[Fault]:
    owned = {param for opt in history.courses for param in opt.params}
    for loss in history.losses.values():
        served = frozenset(loss.used + loss.read)
        total = sum(loss.work.values())
        orphans = history.orphans.get(loss, {}).keys() - owned - history.read.keys()
        if not (served and total and loss.count > 1):
            continue
        wasted = sum(
            work
            for opts, work in loss.work.items()
            if served.isdisjoint(opts) and (opts or (orphans and not loss.tapped))
        )
        needed = {param for opt in served for param in opt.params}
        params = (loss.reached - needed) | orphans if loss.writes - served or orphans else set()
        if params and wasted >= _WORTH_SAYING * total:
            yield Fault(
                "wasted-grad",
                "note",
                f"{loss.label} computes gradient for {named(params)} that nothing uses: "
                f"about {wasted / total:.0%} of its backward",
                f"freeze or detach {named(params)} for this loss, or pass inputs= to the backward",
                [Spot(loss.site, "backward")],
                loss.count,
                min(loss.writes - served, key=lambda opt: opt.number, default=None),
                params,
                loss,
            )
