"""Parts of a graph that were computed from weights which have changed since."""

import threading
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

import torch

from gradtight._torch.node_kinds import operation
from gradtight._torch.nodes import Node, is_leaf, saved_tensors
from gradtight.audit.events import Opt, Stale
from gradtight.audit.observer.registry import Slot
from gradtight.audit.observer.trace.graph import Walk
from gradtight.probe.sites import Site
from gradtight.probe.values import address

Kind = Literal["graph", "cast"]


def now() -> int:
    """The age that the next node will have."""
    # Private: a fused step raises no version counter, so only this order shows what came first.
    return int(torch._C._autograd._get_sequence_nr())


@dataclass(eq=False, slots=True)
class Change:
    """An optimizer's step, or an edit by hand."""

    slots: list[Slot]
    site: Site
    by: Opt | None
    age: int
    thread: int


def find_stale(walk: Walk, changes: list[Change]) -> list[Stale]:
    oldest = min((age for age in walk.age.values() if age >= 0), default=None)
    recent = [c for c in changes if oldest is not None and c.age > oldest and c.thread == threading.get_ident()]
    if not recent:
        return []
    by_storage: dict[int, tuple[Change, Slot]] = {}
    by_bit: dict[int, Change] = {}
    for change in sorted(recent, key=lambda change: change.age):
        for slot in change.slots:
            if (tensor := slot.tensor()) is not None and address(tensor):
                by_storage[address(tensor)] = change, slot
                by_bit[slot.bit] = change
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


def _needing(walk: Walk, node: Node, weight: int) -> int:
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


def _stale(walk: Walk, kind: Kind, change: Change, hits: list[tuple[Node, int, int]]) -> Stale:
    weights = affected = 0
    for _, weight, needing in hits:
        weights |= weight
        affected |= needing
    params = walk.registry.params
    return Stale(kind, walk.site_of(hits[-1][0]), change.site, change.by, params(weights), params(affected))
