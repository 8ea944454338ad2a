"""The events of one iteration, for a report to draw."""

from typing import NamedTuple

from gradtight.audit import events as e
from gradtight.audit.ledger.history import LossHistory, owners_of
from gradtight.probe.sites import Site

# Two iterations of a loop with a long window of accumulation.
_EVENTS_KEPT = 400


class Moment(NamedTuple):
    kind: str
    site: Site | None
    opts: e.Opts
    loss: LossHistory | None = None


class Timeline:
    """The first events of a run."""

    def __init__(self) -> None:
        self.open = True
        self._moments: list[Moment] = []

    def add(self, moment: Moment) -> None:
        if self.open:
            self._moments.append(moment)
            self.open = len(self._moments) < _EVENTS_KEPT

    def add_event(self, event: object, last_loss: LossHistory | None) -> None:
        match event:
            case e.Backward() if last_loss:
                self.add(Moment("backward", event.site, last_loss.writes, last_loss))
            case e.OptimizerStep():
                self.add(Moment("skipped step" if event.skipped else "step", event.site, frozenset({event.opt})))
            case e.Forward() if event.site:
                self.add(Moment("forward", event.site, owners_of(event.used)))
            case e.Clear() | e.Clip() | e.Unscale():
                self.add(Moment(type(event).__name__.lower(), event.site, owners_of(event.params)))

    def iteration(self) -> list[Moment]:
        """One period of the optimizer that steps least often, begun where the program's first iteration began."""
        moments = self._moments
        places: dict[e.Opts, list[int]] = {}
        for index, moment in enumerate(moments):
            if moment.kind.endswith("step"):
                places.setdefault(moment.opts, []).append(index)
        repeating = [found for found in places.values() if len(found) > 1]
        if not repeating:
            return moments
        start, end = min(repeating, key=len)[:2]
        opening = next((i for i in range(start + 1, end + 1) if moments[i][:2] == moments[0][:2]), start + 1)
        return moments[opening : opening + end - start]
