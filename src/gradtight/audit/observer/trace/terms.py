"""The addends of a loss that were computed from behind a cut."""

from typing import NamedTuple

from gradtight._torch.nodes import Node, is_leaf, is_scalar
from gradtight.audit.events import Params, StopGradient, Term
from gradtight.audit.observer.registry import HIDDEN, INPUT, Registry
from gradtight.audit.observer.trace.graph import LossGraph
from gradtight.audit.observer.trace.reach import inputs_first
from gradtight.audit.observer.trace.taint import Flow
from gradtight.probe.nodes import OPERANDS, SITE
from gradtight.probe.sites import Site


class Operand(NamedTuple):
    """One side of a sum, as the tracer saw it."""

    age: int | None
    """Of its node; None without one."""
    flow: Flow
    value: float | None
    """None unless it is a scalar."""
    per_sample: bool
    """Added as one number for each sample."""


def find_sums(walk: LossGraph) -> frozenset[Site]:
    """Where the loss's terms were added up, leaving out sums with a 0 that stands in for an absent term."""
    sums = [(node.metadata[SITE], node.metadata[OPERANDS]) for node in walk.spine if _is_sum(node)]
    absent = {site for site, sides in sums if any(side.age is None and side.value == 0 for side in sides[1:])}
    return frozenset(site for site, _ in sums) - absent


def find_terms(walk: LossGraph) -> list[Term]:
    operands = [(n.metadata[SITE], side) for n in walk.spine if _is_sum(n) for side in n.metadata[OPERANDS]]
    if not any(operand.flow for _, operand in operands):
        return []
    by_age = {node._sequence_nr(): node for node in walk.spine}
    wholes: set[Node] = set()  # sums of terms, which are judged by their parts
    for node, children in walk.edges.items():
        if node in walk.spine and (_is_sum(node) or not wholes.isdisjoint(children)):
            wholes.add(node)
    surrogates = _surrogates(walk, operands)
    live_values = [operand.value for _, operand in operands if operand.age is not None and operand.value]
    terms = []
    for site, operand in operands:
        node = by_age.get(operand.age)
        mask = walk.reach[node] if node else 0
        if not operand.flow or operand.value == 0 or node in wholes or mask & HIDDEN:
            continue
        open_ended = bool(mask & INPUT) and not all(map(is_scalar, inputs_first([node])))
        if open_ended and mask != INPUT:
            continue
        if mask or site not in surrogates:
            ratios = tuple(operand.value / value for value in live_values) if operand.value and not mask else ()
            doubtful = operand.value is None and not operand.per_sample
            dead = behind(operand.flow, walk.registry, trainable=True)
            terms.append(Term(site, walk.registry.params(mask), dead, doubtful, open_ended, ratios))
    return terms


def behind(flow: Flow, registry: Registry, trainable: bool = False) -> dict[StopGradient, Params]:
    found = {}
    for cut, (mask, _) in flow.items():
        leaves = registry.leaves_in(mask)
        if params := [s.param for s in leaves if not trainable or getattr(s.tensor(), "requires_grad", False)]:
            found[cut] = frozenset(params)
    return found


def _is_sum(node: Node) -> bool:
    return not is_leaf(node) and OPERANDS in node.metadata


def _surrogates(walk: LossGraph, operands: list[tuple[Site, Operand]]) -> set[Site]:
    """Sums that swap a live term's value for another and keep its gradient: `s - s.detach() + hard`."""
    own = {node._sequence_nr() for node in walk.edges if node in walk.spine or is_scalar(node)}
    return {
        site
        for site, operand in operands
        if (operand.age is None or operand.value == 0) and any(sources & own for _, sources in operand.flow.values())
    }
