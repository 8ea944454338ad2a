"""A forward uses autocast's cached copy of weights that have since been stepped."""

from collections.abc import Iterator

from gradtight.audit.events import StaleWeights
from gradtight.audit.faults import Fault, FaultLocation, named, times
from gradtight.audit.ledger.changes import GraphWalked
from gradtight.audit.ledger.history import LossHistory
from gradtight.audit.rule import REPEATED, Repeat, Rule
from gradtight.probe.sites import Site


class _StaleCasts(dict[Site, Repeat[StaleWeights]]):
    """Of one loss, by the place that changed the weights."""


class StaleCast(Rule):
    sure_after = REPEATED

    def start(self) -> None:
        self.ledger.subscribe(GraphWalked, self._note)

    def faults(self) -> Iterator[Fault]:
        reported = set()
        for loss in self.history.losses.values():
            for changed, seen in loss.state(_StaleCasts).items():
                if changed not in reported:
                    reported.add(changed)
                    yield _fault(loss, seen.first, seen.count)

    def _note(self, event: GraphWalked) -> None:
        known = event.loss.state(_StaleCasts)
        for stale in event.graph.stale:
            if stale.kind == "cast":
                self.count_repeat(known, stale.changed, stale)


def _fault(loss: LossHistory, stale: StaleWeights, count: int) -> Fault:
    locations = [
        FaultLocation(stale.forward, "forward", "uses the old copy"),
        FaultLocation(stale.changed, "step", "changes the weights, but not the copy"),
        FaultLocation(loss.site, "backward"),
    ]
    message = f"{loss.label} is computed from a low-precision copy of {named(stale.weights)} "
    message += f"that is older than the weights {times(count, loss.walked, 'examined passes')}"
    fix = "put only the forward inside autocast, or call torch.clear_autocast_cache() after the step"
    return Fault("error", message, fix, locations, count, stale.by, stale.weights, loss)
