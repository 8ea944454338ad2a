"""A backward whose gradients come back to the caller, and that leaves every `.grad` as it found it."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from gradtight.errors import GradtightError
from gradtight.training.autograd.freezing import thawing_arguments
from gradtight.training.autograd.functions import asking_only_for
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.reentrant import allowing_inputs
from gradtight.training.autograd.staleness import (
    refuse_if_stale,
    refusing_stale_recomputation,
    stale_graph,
    step_behind,
)

Gradients = dict[Tensor, Tensor]
Backward = Callable[[Tensor, list[Any], bool], None]  # takes a loss, its inputs, and retain_graph
_storage_id = torch._C._storage_id  # type: ignore[attr-defined]  # much quicker than untyped_storage()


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
            if graph.functions and reached:
                with asking_only_for(set(reached), graph):
                    return _collect(reached, backward, loss, reached, retain_graph)
            return _collect(reached, backward, loss, reached, retain_graph) if reached else {}
        # A node that hides one of our parameters is named as an input, so that it runs.
        hiding = {node: hidden for node, hidden in graph.reentrant.items() if not hidden.isdisjoint(own)}
        inputs = [*reached, *(GradientEdge(node, 0) for node in hiding)]
        retain_graph = retain_graph or any(not hidden.issubset(own) for hidden in hiding.values())
        if not inputs:
            return {}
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


def run_backward(loss: Tensor, inputs: list[Any], retain_graph: bool) -> None:
    if type(loss) is not Tensor or not loss.is_floating_point() or torch.overrides.has_torch_function_unary(loss):
        torch.autograd.backward(loss, inputs=inputs, retain_graph=retain_graph)
        return
    # What that call comes down to for a plain scalar. Its checks of the arguments take 3% of a small GAN's step.
    torch.autograd._engine_run_backward(
        (loss,),
        (torch.ones_like(loss),),
        retain_graph,
        False,
        tuple(inputs),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def _collect(leaves: list[Tensor], backward: Backward, *arguments: Any) -> Gradients:
    set_aside = [(leaf, grad) for leaf in leaves if (grad := leaf.grad) is not None]
    for leaf, _ in set_aside:
        leaf.grad = None
    try:
        backward(*arguments)
        return _apart({leaf: grad for leaf in leaves if (grad := leaf.grad) is not None})
    finally:
        for leaf in leaves:
            leaf.grad = None
        for leaf, grad in set_aside:
            leaf.grad = grad


def _apart(grads: Gradients) -> Gradients:
    """Two parameters that are viewed and then added get views of one gradient, which would be clipped twice."""
    dense = [grad for grad in grads.values() if not grad.is_sparse]
    if len(set(map(_storage_id, dense))) == len(dense):
        return grads
    users = Counter(map(_storage_id, dense))
    return {
        leaf: grad if grad.is_sparse or users[_storage_id(grad)] == 1 else grad.clone() for leaf, grad in grads.items()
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
