"""Replicas step on different gradients or hold different weights."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gradtight.audit.events import Param
from gradtight.audit.faults import listed, networks, times
from gradtight.audit.record import Finding, Location

Cause = Literal["bypassed", "outside", "unwrapped", "start", "unsure"]
_REMARKS: dict[Cause, tuple[str, str]] = {
    "bypassed": (
        "left their gradients different, or they were changed afterwards",
        "call the DistributedDataParallel wrapper, not its .module, and run the last forward and backward "
        "before each step outside no_sync; let all ranks edit, skip and step alike",
    ),
    "outside": (
        "averages only the parameters inside DistributedDataParallel",
        "put them inside a DistributedDataParallel, or all-reduce their gradients before the step",
    ),
    "unwrapped": (
        "leaves each rank with its own gradient",
        "wrap the model in DistributedDataParallel, or all-reduce the gradients before the step",
    ),
    "start": (
        "gives every rank the same gradient",
        "broadcast the weights once they are made or loaded, and give all ranks the same edits and learning rate",
    ),
    "unsure": ("", "if they are shards or are averaged now and then, nothing; otherwise synchronise them"),
}


@dataclass
class Replica:
    """One rank's samples of one optimizer. Each list follows `names`; `probe.replicas` describes them."""

    rank: int
    optimizer: str
    names: list[str]
    step: Location
    backward: Location | None
    definitions: list[Location | None]
    groups: list[list[int] | None]
    constant: list[bool]
    gradients: dict[str, list[float | None]]
    weights: dict[str, list[float | None]]


@dataclass
class _Drift:
    gradients: int
    weights: int
    samples: int
    from_the_start: bool
    recovers: bool


def check(replicas: list[Replica]) -> Iterator[Finding]:
    """`replicas` are the same optimizer on each rank of one job."""
    first = replicas[0]
    drifts: dict[int, _Drift] = {}
    for index, group in enumerate(first.groups):
        peers = [r for r in replicas[1:] if r.names == first.names and (group is None or r.rank in group)]
        found = [drift for peer in peers if (drift := _compare(first, peer, index))]
        if found:
            drifts[index] = max(found, key=lambda drift: drift.gradients)
    # Weights that differ from the start, in their gradients too, look like shards of a split model.
    sharded = any(d.from_the_start and d.gradients and first.groups[i] is None for i, d in drifts.items())
    causes: dict[Cause, list[int]] = defaultdict(list)
    for index, drift in drifts.items():
        causes[_cause(first, index, drift, sharded)].append(index)
    for cause, indices in causes.items():
        # Once some weights differ, so does what any backward computes from them.
        if cause != "unsure" or len(causes) == 1:
            yield _finding(first, cause, indices, drifts[indices[0]])


def _compare(first: Replica, second: Replica, index: int) -> _Drift | None:
    steps = [
        step
        for step in first.weights
        if step in second.weights and len(first.weights[step]) == len(second.weights[step]) > index
    ]
    weights = [_differ(first.weights[step][index], second.weights[step][index], 1e-6) for step in steps]
    gradients = [_differ(first.gradients[step][index], second.gradients[step][index], 1e-4) for step in steps]
    if sum(weights) < 2 or first.weights[steps[0]][index] is None:
        return None
    # Nothing that no rank trains can drift.
    if all(replica.gradients[step][index] is None for replica in (first, second) for step in steps):
        return None
    recovers = not all(weights[weights.index(True) :]) and not _by_chance(first, second, steps, weights)
    return _Drift(sum(gradients), sum(weights), len(steps), weights[0], recovers)


def _by_chance(first: Replica, second: Replica, steps: list[str], differing: list[bool]) -> bool:
    """Averaging makes all weights agree at once; under Adam a single one can agree by accident."""
    later = steps[differing.index(True) :]
    return not any(first.weights[step] == second.weights[step] for step in later)


def _differ(first: float | None, second: float | None, tolerance: float) -> bool:
    if first is None or second is None:
        return first is not second
    return math.isfinite(first + second) and not math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-9)


def _cause(replica: Replica, index: int, drift: _Drift, sharded: bool) -> Cause:
    if drift.recovers:
        return "unsure"
    if not drift.gradients:
        return "unsure" if sharded and replica.constant[index] else "start"
    if replica.groups[index] is not None:
        return "bypassed"
    if sharded:
        return "unsure"
    return "outside" if any(replica.groups) else "unwrapped"


def _finding(replica: Replica, cause: Cause, indices: list[int], drift: _Drift) -> Finding:
    remark, fix = _REMARKS[cause]
    names = [replica.names[index] for index in indices]
    what = "step on different gradients for" if drift.gradients else "hold different weights for"
    count = drift.gradients or drift.weights
    backward = replica.backward and Location(**{**vars(replica.backward), "note": remark})
    definition = replica.definitions[indices[0]] if cause != "bypassed" else None
    return Finding(
        "rank-drift",
        "note" if cause == "unsure" else "error",
        f"the ranks {what} {listed(networks(map(Param, names)))} {times(count, drift.samples, 'sampled steps')}",
        fix,
        [place for place in (backward, replica.step, definition) if place],
        count,
        replica.optimizer,
        names,
    )
