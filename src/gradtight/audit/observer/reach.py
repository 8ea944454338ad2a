"""Which parameters a node of autograd's graph leads to."""

from torch import Tensor, nn

from gradtight._torch.nodes import Node, backward_code, function_of, inputs_first, is_leaf
from gradtight.audit.observer.registry import HIDDEN, INPUT, Registry

_REACH = "gradtight.reach"


def own_bits(node: Node, registry: Registry) -> int:
    """What the node itself stands for, apart from its inputs."""
    if is_leaf(node):
        tensor = node.variable
        if leaf := registry.find(tensor):
            return leaf.bit
        return registry.leaf(tensor).bit if type(tensor) is nn.Parameter else INPUT
    # A reentrant checkpoint's parameters are in a graph that does not exist yet.
    function = function_of(node)
    return HIDDEN if function and backward_code(function) in registry.reentrant else 0


def parameters_behind(tensor: Tensor, registry: Registry) -> int:
    """Those that a gradient of this tensor would reach."""
    if tensor.grad_fn:
        return _reach(tensor.grad_fn, registry) & ~(INPUT | HIDDEN)
    leaf = registry.find(tensor)
    return leaf.bit if leaf else 0


def _reach(root: Node, registry: Registry) -> int:
    """Remembered on the nodes themselves, so that a forward with many stop-gradients walks each node once."""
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
