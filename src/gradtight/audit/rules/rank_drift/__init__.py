"""Replicas step on different gradients or hold different weights."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any, NamedTuple

from gradtight.audit.events import Opt
from gradtight.audit.places import locate
from gradtight.audit.record import Finding, Location
from gradtight.audit.rule import ProcessState, Rule
from gradtight.audit.rules.rank_drift.compare import Replica, compare
from gradtight.probe.sites import Site


class ReplicaFound(NamedTuple):
    """An event, before an optimizer's first sample. Each list follows its parameters."""

    opt: Opt
    site: Site
    job: str
    groups: list[list[int] | None]
    """The ranks that a DistributedDataParallel keeps each parameter equal among."""
    constant: list[bool]
    """All its elements are equal, as a new bias's are."""


class ReplicaSample(NamedTuple):
    """An event: fingerprints before a step, with None for a parameter that is sharded or has no gradient."""

    opt: Opt
    step: int
    gradients: list[float | None]
    weights: list[float | None]


class RankDrift(Rule):
    def start(self) -> None:
        self._found: list[ReplicaFound] = []
        self._samples: dict[Opt, list[ReplicaSample]] = defaultdict(list)
        self.ledger.subscribe(ReplicaFound, self._found.append)
        self.ledger.subscribe(ReplicaSample, lambda sample: self._samples[sample.opt].append(sample))

    def state(self) -> dict[str, Any] | None:
        if not self._found:
            return None
        return {"job": self._found[-1].job, "replicas": [asdict(self._replica(found)) for found in self._found]}

    @staticmethod
    def findings(states: list[ProcessState]) -> Iterator[Finding]:
        # A command may run several jobs on one port, one after the other.
        runs: Counter[tuple[str, int]] = Counter()
        groups: dict[object, list[Replica]] = defaultdict(list)
        for rank, state in states:
            job = state["job"]
            runs[job, rank] += 1
            for index, data in enumerate(state["replicas"]):
                places = {key: data[key] and Location(**data[key]) for key in ("step", "backward")}
                places["definitions"] = [place and Location(**place) for place in data["definitions"]]
                groups[job, runs[job, rank], index].append(Replica(**{**data, **places, "rank": rank}))
        for replicas in groups.values():
            yield from compare(replicas)

    def _replica(self, found: ReplicaFound) -> Replica:
        opt, samples = found.opt, self._samples[found.opt]
        losses = [loss for loss in self.history.losses.values() if opt in loss.used or opt in loss.used_by_hand]
        return Replica(
            rank=0,  # `findings` is told the true one
            optimizer=opt.name,
            names=[param.name for param in opt.params],
            step=locate(found.site, "step", "steps on each rank"),
            backward=locate(losses[-1].site, "backward") if losses else None,
            definitions=[locate(p.made, "definition", "makes them") if p.made else None for p in opt.params],
            groups=found.groups,
            constant=found.constant,
            gradients={str(sample.step): sample.gradients for sample in samples},
            weights={str(sample.step): sample.weights for sample in samples},
        )
