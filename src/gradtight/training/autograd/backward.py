"""A backward whose gradients come back to the caller, and that leaves every `.grad` as it found it."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradtight._torch.autograd import allowing_inputs
from gradtight._torch.nodes import input_nodes
from gradtight._torch.tensors import storage_id
from gradtight.errors import GradtightError
from gradtight.training.autograd.freezing import thawing_arguments
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import (
    refuse_if_stale,
    refusing_stale_recomputation,
    stale_graph,
    step_behind,
)

Gradients = dict[Tensor, Tensor]
Backward = Callable[[Tensor, list[Any], bool], None]  # takes a loss, its inputs, and retain_graph


def gradients(
    loss: Tensor, graph: Graph, own: Collection[Tensor], backward: Backward, retain_graph: bool, owner: str
) -> Gradients:
    """The gradient of each leaf in `own` that gets one.

    It is `autograd.grad`, but by way of `.grad`: hooks and FSDP2 expect that, and each result is then a tensor of
    its own, laid out as its parameter is, that may be changed in place.
    """
    refuse_if_stale(graph, own, owner)
    reached = [leaf for leaf in graph.leaves if leaf in own and leaf.requires_grad]
    try:
        if not graph.reentrant:
            if not graph.functions:
                return _collect(reached, backward, loss, reached, retain_graph) if reached else {}
            with _asking_only_for(set(reached), graph):
                return _collect(reached, backward, loss, reached, retain_graph) if reached else {}
        # A node that hides one of our parameters is named as an input, so that it runs.
        hiding = [node for node, hidden in graph.reentrant.items() if not hidden.isdisjoint(own)]
        if not (inputs := [*reached, *(GradientEdge(node, 0) for node in hiding)]):
            return {}
        # Such a node frees what it has saved for all of its parameters, and another Updater may own the rest.
        retain_graph = retain_graph or any(not graph.reentrant[node].issubset(own) for node in hiding)
        with (
            allowing_inputs(),
            refusing_stale_recomputation(graph, owner),
            thawing_arguments(graph.reentrant) as thawed,
        ):
            found = _collect(list(graph.all_leaves().union(own, thawed)), backward, loss, inputs, retain_graph)
        return {leaf: found[leaf] for leaf in own if leaf in found}
    except RuntimeError as error:
        if explained := explain(error, graph, owner):
            raise explained from error
        raise


@contextmanager
def _asking_only_for(leaves: Collection[Tensor], graph: Graph) -> Iterator[None]:
    """Inside, each custom Function's `needs_input_grad` names only the inputs that lead to these leaves.

    Otherwise a Function computes every gradient that its forward could need, whatever `inputs=` says.
    """
    wanted = graph.nodes_toward(leaves).union(graph.leaves[leaf] for leaf in leaves)
    asked = {node: node.needs_input_grad for node in graph.functions if node in wanted}
    for node, needs in asked.items():
        if len(children := input_nodes(node)) == sum(needs):
            is_wanted = (child in wanted for child in children)
            node.needs_input_grad = tuple(need and next(is_wanted) for need in needs)
    try:
        yield
    finally:
        for node, needs in asked.items():
            node.needs_input_grad = needs


def _collect(leaves: list[Tensor], backward: Backward, *arguments: Any) -> Gradients:
    set_aside = [(leaf, grad) for leaf in leaves if (grad := leaf.grad) is not None]
    for leaf, _ in set_aside:
        leaf.grad = None
    try:
        backward(*arguments)
        return _without_shared_storage({leaf: grad for leaf in leaves if (grad := leaf.grad) is not None})
    finally:
        for leaf in leaves:
            leaf.grad = None
        for leaf, grad in set_aside:
            leaf.grad = grad


def _without_shared_storage(grads: Gradients) -> Gradients:
    """Two parameters that are viewed and then added get views of one gradient, which would be clipped twice."""
    dense = [grad for grad in grads.values() if not grad.is_sparse]
    if len(set(map(storage_id, dense))) == len(dense):
        return grads
    users = Counter(map(storage_id, dense))
    return {
        leaf: grad if grad.is_sparse or users[storage_id(grad)] == 1 else grad.clone() for leaf, grad in grads.items()
    }


def explain(error: RuntimeError, graph: Graph, owner: str) -> GradtightError | None:
    """torch's complaint about a backward, in terms of Updaters."""
    message = str(error)
    if "modified by an inplace operation" in message or "has been modified inplace" in message:
        step = step_behind(message, graph)
        return stale_graph(owner, step) if step else None
    if "through the graph a second time" in message:
        return GradtightError(
            f"{owner}: an earlier backward has freed part of this loss's graph. Pass retain_graph=True to the "
            "earlier minimize, hand both losses to gt.minimize({updater: loss, ...}), or run the forward again."
        )
    if "donated buffers" in message:
        return GradtightError(
            f"{owner} must keep the graph of a compiled module for another backward, and torch.compile has given "
            "its buffers away. Set torch._functorch.config.donated_buffer = False before compiling; for a gradient "
            "penalty, call the uncompiled module."
        )
    if "does not currently support double backward" in message:
        return GradtightError(
            f"{owner}: torch.compile cannot differentiate a gradient. Call the uncompiled module for the penalty."
        )
    return None
