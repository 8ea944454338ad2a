"""Splitting a loss into the terms that it is a weighted sum of."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from gradtight._torch.node_kinds import is_linear, operation
from gradtight._torch.nodes import Node, input_nodes, saved_tensors

Carried = TypeVar("Carried")


def split_sum(
    tops: Iterable[tuple[Node, Carried]], summands: Callable[[Node, Carried], list[tuple[Node, Carried]] | None]
) -> Iterator[tuple[Node, Carried]]:
    """The terms under these nodes, in the order in which they were written, and as often as they are added.

    `summands(node, carried)` gives the inputs of a node that only adds or weights them, or None for a term. With each
    goes what the caller carries down from the top, such as the term's factor.
    """
    pending = list(tops)[::-1]
    while pending:
        node, carried = pending.pop()
        below = summands(node, carried)
        if below is None:
            yield node, carried
        else:
            pending += reversed(below)


def nodes_through(roots: list[Node], passes: Callable[[Node], bool]) -> dict[Node, None]:
    """The roots, and what they lead to through nodes that pass: each once, in an order that no address affects."""
    found = dict.fromkeys(roots)

    def unseen_inputs(node: Node, _: None) -> list[tuple[Node, None]] | None:
        if not passes(node):
            return None
        unseen = [(child, None) for child in input_nodes(node) if child not in found]
        found.update(unseen)
        return unseen[::-1]

    list(split_sum(reversed(found.items()), unseen_inputs))
    return found


def loss_sum(roots: list[Node]) -> dict[Node, None]:
    """The nodes that add up and weight a loss's terms, with the top node of each term."""
    return nodes_through(roots, lambda node: is_linear(node) and not _weighs_elements(node))


def _weighs_elements(node: Node) -> bool:
    """As in p * (log p - log q), or by a weight of 0: what is inside is no longer a term of its own."""
    if operation(node) not in ("Mul", "Div"):
        return False
    return any(factor.numel() != 1 or not factor.any() for factor in saved_tensors(node).values())
