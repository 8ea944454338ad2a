"""The events of one iteration, for a report to draw."""

from typing import NamedTuple

from gradtight.audit import events as e
from gradtight.audit.ledger.history import Loss, Opts
from gradtight.probe.sites import Site

_EVENTS_KEPT = 400


class Moment(NamedTuple):
    kind: str
    site: Site | None
    opts: Opts
    loss: Loss | None = None


class Timeline:
    def __init__(self) -> None:
        self.open = True
        self._moments: list[Moment] = []

    def add(self, event: e.Event, loss: Loss | None) -> None:
        match event:
            case e.Backward() if loss:
                self._moments.append(Moment("backward", event.site, loss.writes, loss))
            case e.OptimizerStep():
                kind = "skipped step" if event.skipped else "step"
                self._moments.append(Moment(kind, event.site, frozenset({event.opt})))
            case e.Forward() if event.site:
                self._moments.append(Moment("forward", event.site, _owners(frozenset(event.used))))
            case e.Clear() | e.Clip() | e.Unscale():
                self._moments.append(Moment(type(event).__name__.lower(), event.site, _owners(event.params)))
            case e.SchedulerStep() if event.site:
                self._moments.append(Moment("scheduler", event.site, event.schedule.drives))
        self.open = len(self._moments) < _EVENTS_KEPT

    def iteration(self) -> list[Moment]:
        """One period of the optimizer that steps least often, begun where the program's first iteration began."""
        moments = self._moments
        places: dict[Opts, list[int]] = {}
        for index, moment in enumerate(moments):
            if moment.kind.endswith("step"):
                places.setdefault(moment.opts, []).append(index)
        repeating = [found for found in places.values() if len(found) > 1]
        if not repeating:
            return moments
        rarest = min(repeating, key=len)
        start, end = rarest[:2]
        opening = next((i for i in range(start + 1, end + 1) if moments[i][:2] == moments[0][:2]), start + 1)
        return moments[opening : opening + end - start]


def _owners(params: e.Params) -> Opts:
    return frozenset().union(*{param.owners for param in params})
