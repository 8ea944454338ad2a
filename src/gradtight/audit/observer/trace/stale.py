"""Parts of a graph that were computed from weights which have changed since."""

import math
import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from gradtight._torch.autograd import next_sequence_nr
from gradtight._torch.node_kinds import operation
from gradtight._torch.nodes import Node, is_leaf, saved_tensors
from gradtight.audit.events import GraphSummary, Opt, StaleWeights
from gradtight.audit.observer.loss_graph import LossGraph
from gradtight.audit.observer.probe import LiveStep, Observed, Probe
from gradtight.audit.observer.registry import Leaf
from gradtight.probe.backwards import BackwardCall
from gradtight.probe.sites import Site, call_site
from gradtight.probe.values import address

Kind = Literal["graph", "cast"]
_MOST_CHANGES = 256


@dataclass(eq=False, slots=True)
class Change:
    """An optimizer's step, or an edit by hand."""

    leaves: list[Leaf]
    site: Site
    by: Opt | None
    age: int
    thread: int


class StaleWeightsProbe(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        # The last change by each optimizer, and by each line that edits.
        self._changes: dict[Opt | Site, Change] = {}
        self._unedited: dict[Leaf, float] = {}

    def step_ready(self, step: LiveStep) -> None:
        if not step.call.skipped:
            self._changed(step.owner.opt, step.leaves, step.call.site)
            self._unedited.clear()

    def weight_edited(self, leaf: Leaf, before: float, after: float) -> None:
        original = self._unedited.setdefault(leaf, before)
        if original != before and math.isclose(after, original, rel_tol=1e-6):  # put back as it was
            for change in self._changes.values():
                change.leaves = [other for other in change.leaves if change.by or other is not leaf]
        else:
            site = call_site()
            known = self._changes.get(site)
            in_same_loop = known.leaves if known and known.age == next_sequence_nr() else []
            self._changed(site, [*in_same_loop, leaf], site)

    def backward_traced(self, call: BackwardCall, graph: LossGraph, described: GraphSummary) -> None:
        described.stale = find_stale(graph, list(self._changes.values()))

    def _changed(self, key: Opt | Site, leaves: list[Leaf], site: Site) -> None:
        if len(self._changes) >= _MOST_CHANGES:
            self._changes.clear()
        by = key if isinstance(key, Opt) else None
        self._changes[key] = Change(leaves, site, by, next_sequence_nr(), threading.get_ident())


def find_stale(walk: LossGraph, changes: list[Change]) -> list[StaleWeights]:
    oldest = min((age for age in walk.age.values() if age >= 0), default=None)
    recent = [c for c in changes if oldest is not None and c.age > oldest and c.thread == threading.get_ident()]
    if not recent:
        return []
    by_storage: dict[int, tuple[Change, Leaf]] = {}
    by_bit: dict[int, Change] = {}
    for change in sorted(recent, key=lambda change: change.age):
        for leaf in change.leaves:
            if (tensor := leaf.tensor()) is not None and address(tensor):
                by_storage[address(tensor)] = change, leaf
                by_bit[leaf.bit] = change
    found: dict[tuple[Kind, Change], list[tuple[Node, int, int]]] = defaultdict(list)
    for node, children in walk.edges.items():
        for tensor in saved_tensors(node).values():
            if (hit := by_storage.get(address(tensor))) and walk.age[node] < hit[0].age:
                found["graph", hit[0]].append((node, hit[1].bit, _needing(walk, node, hit[1].bit)))
        for cast in children:
            if operation(cast) == "ToCopy" and is_leaf(walk.edges[cast][0]):
                changed = by_bit.get(walk.reach[cast])
                if changed and walk.age[cast] < changed.age <= walk.age[node]:
                    found["cast", changed].append((node, walk.reach[cast], walk.mask))
    return [_stale(walk, kind, change, hits) for (kind, change), hits in found.items()]


def _needing(walk: LossGraph, node: Node, weight: int) -> int:
    """The parameters whose gradient this node computes from the weight. A layer's own do not need it."""
    if node in walk.weights:
        return walk.reach[node]
    mask = 0
    for child in walk.edges[node]:
        if child not in walk.weights or not (walk.reach[child] & weight or _is_bias(child)):
            mask |= walk.reach[child]
    return mask


def _is_bias(node: Node) -> bool:
    return is_leaf(node) and node.variable.ndim == 1


def _stale(walk: LossGraph, kind: Kind, change: Change, hits: list[tuple[Node, int, int]]) -> StaleWeights:
    weights = affected = 0
    for _, weight, needing in hits:
        weights |= weight
        affected |= needing
    params = walk.registry.params
    return StaleWeights(kind, walk.site_of(hits[-1][0]), change.site, change.by, params(weights), params(affected))
