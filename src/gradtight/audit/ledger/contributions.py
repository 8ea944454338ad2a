"""What is in `.grad` now: which losses put it there, at what scale, and who has used it."""

import math
from collections import defaultdict
from dataclasses import dataclass

from gradtight.audit.events import GradientSample, Param, Params
from gradtight.audit.ledger.history import Loss, Opts
from gradtight.probe.sites import Site


@dataclass(eq=False, slots=True)
class Deposit:
    """Gradient from one loss, on parameters that all have the same owners."""

    loss: Loss | None
    params: Params
    owners: Opts
    scales: frozenset[float] = frozenset()
    """The AMP scales that it was computed at; empty if unknown."""
    sketch: GradientSample | None = None
    count: int = 1
    divided: float = 1.0
    unscales: tuple[Site, ...] = ()
    used_by: Opts = frozenset()
    read: bool = False
    scale_asked: bool = False
    spoilt: bool = False
    """It is not finite, so that dropping it is right."""
    latest: bool = True
    """No backward has come since."""

    def kind(self) -> object:
        """Deposits of one kind are added up, so that gradient which piles up for ever costs no memory."""
        return (self.loss, self.owners, self.used_by) if self.used_by else self._unused_kind()

    def absorb(self, other: "Deposit") -> None:
        self.params |= other.params
        self.count += other.count
        self.spoilt |= other.spoilt
        self.latest |= other.latest
        if self.sketch is None or other.sketch is None:
            self.sketch = None
        else:
            self.sketch = added([self.sketch, other.sketch])

    def _unused_kind(self) -> object:
        return self.loss, self.owners, self.scales if self.owners else None, self.divided, self.read


def consolidated(deposits: list[Deposit]) -> list[Deposit]:
    kinds: dict[object, Deposit] = {}
    for deposit in deposits:
        if (known := kinds.setdefault(deposit.kind(), deposit)) is not deposit:
            known.absorb(deposit)
    return list(kinds.values())


def by_owners(params: Params) -> dict[Opts, Params]:
    groups = {param.owners for param in params}
    if len(groups) == 1:
        return {groups.pop(): params}
    found: dict[Opts, list[Param]] = defaultdict(list)
    for param in params:
        found[param.owners].append(param)
    return {owners: frozenset(group) for owners, group in sorted(found.items(), key=_first_made)}


def _first_made(entry: tuple[Opts, list[Param]]) -> list[int]:
    return sorted(opt.number for opt in entry[0])


def added(sketches: list[GradientSample]) -> GradientSample:
    total: GradientSample = {}
    for sketch in sketches:
        for param, values in sketch.items():
            total[param] = total[param] + values if param in total else values
    return total


def dot(first: GradientSample, second: GradientSample) -> float:
    return math.fsum(float(values @ second[param]) for param, values in first.items() if param in second)
