"""Which parameters a node of autograd's graph leads to."""

from collections.abc import Callable, Iterable

from torch import nn

from gradtight._torch.nodes import Node, backward_code, function_of, input_nodes, is_leaf
from gradtight.audit.observer.registry import HIDDEN, INPUT, Registry

_REACH = "gradtight.reach"


def inputs_first(roots: Iterable[Node], done: Callable[[Node], bool] = lambda _: False) -> dict[Node, list[Node]]:
    """Each node with its edges, after all the nodes that those lead to. Graphs are too deep to recurse on."""
    order: dict[Node, list[Node]] = {}
    opened: dict[Node, list[Node]] = {}
    pending = [root for root in roots if not done(root)]
    while pending:
        node = pending[-1]
        if node in opened:
            order.setdefault(pending.pop(), opened[node])
        else:
            children = opened[node] = input_nodes(node)
            pending += [child for child in children if child not in opened and not done(child)]
    return order


def own_bits(node: Node, registry: Registry) -> int:
    if is_leaf(node):
        tensor = node.variable
        if leaf := registry.find(tensor):
            return leaf.bit
        return registry.leaf(tensor).bit if type(tensor) is nn.Parameter else INPUT
    # A reentrant checkpoint's parameters are in a graph that does not exist yet.
    function = function_of(node)
    return HIDDEN if function and backward_code(function) in registry.reentrant else 0


def reach(root: Node, registry: Registry) -> int:
    """Remembered on the nodes themselves, so that a forward with many cuts walks each node once."""
    for node, children in inputs_first([root], _is_known).items():
        if not is_leaf(node):
            mask = own_bits(node, registry)
            for child in children:
                mask |= _known(child, registry)
            node.metadata[_REACH] = mask
    return _known(root, registry)


def _is_known(node: Node) -> bool:
    return is_leaf(node) or _REACH in node.metadata


def _known(node: Node, registry: Registry) -> int:
    return own_bits(node, registry) if is_leaf(node) else int(node.metadata[_REACH])
