"""Each rule is a function of a run's history. `rank_drift` alone needs the samples of several processes."""

from collections.abc import Callable, Iterable

from gradtight.audit.faults import Fault
from gradtight.audit.ledger.history import History
from gradtight.audit.rules import (
    clip,
    dead_term,
    leak,
    loss_scale,
    lost_grad,
    never_stepped,
    non_finite,
    scheduler,
    stale_cast,
    stale_grad,
    stale_graph,
    unowned,
    unreached,
    wasted_grad,
)

RULES: dict[str, Callable[[History], Iterable[Fault]]] = {
    "leak": leak.check,
    "stale-grad": stale_grad.check,
    "lost-grad": lost_grad.check,
    "never-stepped": never_stepped.check,
    "unreached": unreached.check,
    "dead-term": dead_term.check,
    "unowned": unowned.check,
    "loss-scale": loss_scale.check,
    "clip": clip.check,
    "non-finite": non_finite.check,
    "stale-graph": stale_graph.check,
    "stale-cast": stale_cast.check,
    "scheduler": scheduler.check,
    "wasted-grad": wasted_grad.check,
}
NAMES = (*RULES, "rank-drift")
