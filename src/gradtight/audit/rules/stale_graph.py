"""Weights change between a forward and its backward, whether torch notices or not."""

from collections.abc import Iterator

from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import History


def check(history: History) -> Iterator[Fault]:
    crashed = False
    for loss in history.losses.values():
        used = {param for opt in loss.used + loss.read for param in opt.params}
        for repeat in loss.stale.values():
            stale = repeat.example
            # Wrong gradient that nobody steps on does no harm.
            if stale.kind != "graph" or not (loss.failed or used & stale.affected) or crashed:
                continue
            crashed = loss.failed
            who = f"{stale.by.name} steps" if stale.by else f"{named(stale.weights)} is edited"
            effect = "so torch stops the backward" if loss.failed else "and torch does not notice"
            yield Fault(
                "stale-graph",
                "error",
                f"{who} between the forward and the backward of {loss.label}, {effect} "
                + times(repeat.count, loss.walked, "examined passes"),
                f"run the backward at line {loss.site.line.number} before line {stale.changed.line.number}, "
                "or compute the loss after it; detach anything that is carried over from an earlier iteration",
                [
                    Spot(stale.changed, "step" if stale.by else "edit", f"changes {named(stale.weights)} in place"),
                    Spot(loss.site, "backward", "needs the old values"),
                    Spot(stale.forward, "forward", "had used them"),
                ],
                repeat.count,
                stale.by,
                stale.weights,
                loss,
            )
