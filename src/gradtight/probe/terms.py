"""The addends of a loss that were computed from behind a cut."""

from typing import NamedTuple

from gradtight.probe.events import Cut, Params, Term
from gradtight.probe.flows import Flow, is_scalar
from gradtight.probe.graph import Walk
from gradtight.probe.nodes import OPERANDS, SITE, Node, is_leaf, is_linear, operation, saved
from gradtight.probe.reach import inputs_first
from gradtight.probe.registry import HIDDEN, INPUT, Registry
from gradtight.probe.values import is_round

# The same value by another route differs by rounding in 32 bits.
_ROUNDING = 1e-5


class Operand(NamedTuple):
    """One side of a sum, as the tracer saw it."""

    age: int | None
    """Of its node; None without one."""
    flow: Flow
    value: float | None
    """None unless it is a scalar."""
    per_sample: bool
    """Added as one number for each sample."""


def find_terms(walk: Walk) -> list[Term]:
    spine = _spine(walk)
    by_age = {node._sequence_nr(): node for node in spine if not is_leaf(node)}
    operands = [(n, o) for n in by_age.values() for o in n.metadata.get(OPERANDS, ())]
    if not any(operand.flow for _, operand in operands):
        return []
    own = {*by_age, *(node._sequence_nr() for node in walk.edges if is_scalar(node))}
    live_values = [o.value for _, o in operands if o.age is not None and o.value]
    terms = []
    for node, operand in operands:
        mask = walk.reach[by_age[operand.age]] if operand.age in by_age else 0
        # An input that takes gradient may hand it on to the rest of a split backward.
        if not operand.flow or operand.value == 0 or mask & HIDDEN or (mask & INPUT and mask != INPUT):
            continue
        if mask == INPUT and not all(map(is_scalar, inputs_first([by_age[operand.age]]))):
            continue
        if not mask and _only_shifts(operand, own, live_values):
            continue
        dead = behind(operand.flow, walk.registry, trainable=True)
        doubtful = operand.value is None and not operand.per_sample
        terms.append(Term(node.metadata[SITE], walk.registry.params(mask), dead, doubtful))
    return terms


def behind(flow: Flow, registry: Registry, trainable: bool = False) -> dict[Cut, Params]:
    found = {}
    for cut, (mask, _) in flow.items():
        slots = registry.slots_in(mask)
        if params := [s.param for s in slots if not trainable or getattr(s.tensor(), "requires_grad", False)]:
            found[cut] = frozenset(params)
    return found


def _only_shifts(operand: Operand, own: set[int], live_values: list[float]) -> bool:
    """A straight-through correction, or a live term's twin with the other side detached (VQ-VAE)."""
    if any(sources & own for _, sources in operand.flow.values()):
        return True
    return operand.value is not None and any(is_round(operand.value / v, _ROUNDING) for v in live_values)


def _spine(walk: Walk) -> set[Node]:
    """The nodes that the loss is a weighted sum of."""
    spine = set(walk.roots)
    pending = list(spine)
    while pending:
        node = pending.pop()
        if is_linear(node) and not _weighs_elements(node):
            pending += [child for child in walk.edges[node] if child not in spine]
            spine.update(walk.edges[node])
    return spine


def _weighs_elements(node: Node) -> bool:
    """As in p * (log p - log q): what is inside is no longer a term of its own."""
    if operation(node) not in ("Mul", "Div"):
        return False
    factors = saved(node).values()
    return any(f.numel() > 1 or (f.numel() == 1 and not f.requires_grad and f.item() == 0) for f in factors)
