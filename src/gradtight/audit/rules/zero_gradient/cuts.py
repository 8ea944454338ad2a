"""Where in one backward a gradient becomes zero: the node that is given some and hands none on."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gradtight._torch.node_kinds import is_layer, label, operation
from gradtight._torch.nodes import Node, input_nodes, is_scalar, saved_tensors
from gradtight.audit.observer.loss_graph import LossGraph
from gradtight.audit.rules.zero_gradient import Cause, Cut
from gradtight.probe.hooks import Hooks
from gradtight.probe.values import extremes
from gradtight.tracing.terms import nodes_through

# Each with the places of its two factors among its inputs.
_PRODUCTS = {"Mul": {0, 1}, "Mm": {0, 1}, "Bmm": {0, 1}, "Mv": {0, 1}, "Convolution": {0, 1}, "Addmm": {1, 2}}
# Their derivative is 0 over a part of their range, exactly or after rounding.
_SATURATING = ("Relu", "Threshold", "Clamp", "Hardtanh", "Hardsigmoid", "Hardswish", "Sigmoid", "Tanh")
_PICKS = ("Split", "Select", "Slice", "Unbind", "View", "UnsafeView", "Squeeze", "ToCopy")

Gradients = Sequence[Tensor | None]


class CutFinder:
    """Hooks every node above the parameters of `mask`, for one backward."""

    def __init__(self, hooks: Hooks, graph: LossGraph, mask: int) -> None:
        self._graph = graph
        self._mask = mask
        self._found: dict[Cause, Node] = {}
        self._behind: dict[Cause, int] = defaultdict(int)
        nodes = [node for node, children in graph.edges.items() if children and graph.reach[node] & mask]
        self._handles = [node.register_hook(partial(hooks.run, self._note, node)) for node in nodes]

    def finish(self) -> Cut | None:
        """The cut that says most."""
        for handle in self._handles:
            handle.remove()
        if not self._found:
            return None
        cause = min(self._found)
        node, behind = self._found[cause], self._graph.registry.params(self._behind[cause] & self._mask)
        return Cut(cause, label(node), self._graph.site_of(node), behind)

    def _note(self, node: Node, made: Gradients, given: Gradients) -> None:
        zeros = {
            place: gradient
            for place, ((child, _), gradient) in enumerate(zip(node.next_functions, made, strict=True))
            if child and gradient is not None and self._graph.reach[child] & self._mask and not _largest([gradient])
        }
        if zeros and (size := _largest(given)):
            cause = self._cause(node, zeros, size)
            self._found.setdefault(cause, node)
            for place in zeros:
                self._behind[cause] |= self._graph.reach[node.next_functions[place][0]]

    def _cause(self, node: Node, zeros: dict[int, Tensor], given: float) -> Cause:
        name = operation(node)
        if name == "Mul" and _is_weighting(node):
            return Cause.WEIGHTED
        if name.startswith("NllLoss"):
            return Cause.NO_LABELS
        if given < torch.finfo(torch.float16).tiny and any(each.dtype is torch.float16 for each in zeros.values()):
            return Cause.UNDERFLOW
        if name in _PRODUCTS and _PRODUCTS[name] <= zeros.keys():
            return Cause.ZERO_FACTORS
        if name.startswith(_SATURATING):
            return Cause.SATURATED if self._follows_weights(node) else Cause.HINGE
        return Cause.OTHER

    def _follows_weights(self, node: Node) -> bool:
        """An activation does. A hinge or a floor on a loss, which is rightly flat once it is met, does not."""
        inputs = nodes_through(self._graph.edges[node], lambda each: operation(each).startswith(_PICKS))
        return any(is_layer(each) or each in self._graph.weights for each in inputs)


def _is_weighting(node: Node) -> bool:
    """A product with one constant number, as in `0 * head(x).sum()`."""
    if len(input_nodes(node)) > 1:
        return False
    return is_scalar(node) or all(factor.numel() == 1 for factor in saved_tensors(node).values())


def _largest(gradients: Gradients) -> float:
    return max((abs(value) for each in gradients if each is not None for value in extremes(each)), default=0.0)
