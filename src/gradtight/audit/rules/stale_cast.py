"""A forward uses autocast's cached copy of weights that have since been stepped."""

from collections.abc import Iterator

from gradtight.audit.faults import Fault, Spot, named, times
from gradtight.audit.ledger.history import History


def check(history: History) -> Iterator[Fault]:
    reported = set()
    for loss in history.losses.values():
        for repeat in loss.stale.values():
            stale = repeat.example
            if stale.kind != "cast" or stale.changed in reported:
                continue
            reported.add(stale.changed)
            yield Fault(
                "stale-cast",
                "error",
                f"{loss.label} is computed from a low-precision copy of {named(stale.weights)} "
                f"that is older than the weights {times(repeat.count, loss.walked, 'examined passes')}",
                "put only the forward inside autocast, or call torch.clear_autocast_cache() after the step",
                [
                    Spot(stale.forward, "forward", "uses the old copy"),
                    Spot(stale.changed, "step", "changes the weights, but not the copy"),
                    Spot(loss.site, "backward"),
                ],
                repeat.count,
                stale.by,
                stale.weights,
                loss,
            )
