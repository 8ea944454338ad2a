"""Whether a gradient would pass through weights that have changed since the forward used them.

torch checks only the tensors that a node has saved. It misses weights that were saved as a copy (weight norm,
autocast), and those that are recomputed or gathered again (checkpoints, FSDP2), where the gradient comes out wrong.
"""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch.utils.checkpoint
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from gradtight._torch.node_kinds import is_lookup, is_named_as_layer, only_rearranges
from gradtight._torch.nodes import Node, output_shape, saved_slots, sequence_nr
from gradtight.errors import GradtightError
from gradtight.training.autograd.clocks import nodes_on_our_clock
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.steps import StepTime, every_trained_leaf, stepped_since


def weights_crossed(graph: Graph, own: Collection[Tensor]) -> set[Tensor]:
    """The weights that the gradient passes through on its way to `own`, those included."""
    visible = {leaf for leaf, _ in _crossings(graph, own, graph.leaves)}
    return visible.union(*(graph.reentrant.get(node, ()) for node in graph.nodes_toward(own)))


def refuse_if_stale(graph: Graph, own: Collection[Tensor], owner: str) -> None:
    if not (stepped := stepped_since(_oldest(graph), graph.leaves)):
        return
    # Part of a graph is often older than a step (G's forward, and D's step), but seldom holds its weights.
    last = max(step.time for step in stepped.values())
    held = {child for node, below in graph.children.items() if sequence_nr(node) < last for child, _ in below}
    if not (suspects := [leaf for leaf in stepped if graph.leaves[leaf] in held]):
        return
    stale = {
        node: stepped[leaf] for leaf, node in _crossings(graph, own, suspects) if sequence_nr(node) < stepped[leaf].time
    }
    if stale and (certain := nodes_on_our_clock(graph).intersection(stale)):
        raise stale_graph(owner, stale[max(certain, key=sequence_nr)])


@contextmanager
def refusing_stale_recomputation(graph: Graph, owner: str) -> Iterator[None]:
    """Stop the backward if a reentrant node turns out to recompute with weights that were stepped after it ran."""
    with ExitStack() as hooks:
        for node, hidden in graph.reentrant.items():
            if stepped := stepped_since(sequence_nr(node), hidden):
                _watch(hooks, node, stepped, owner)
        yield


def has_layers_from(graph: Graph, times: range) -> bool:
    """Whether weights were applied to data, on the way to this graph's tensors, at these times."""
    found = [node for node in graph.children if sequence_nr(node) in times and is_named_as_layer(node)]
    return bool(found) and not nodes_on_our_clock(graph).isdisjoint(found)


def step_behind(complaint: str, graph: Graph) -> StepTime | None:
    """The latest step since the forward that changed a weight like the tensor that torch complains of."""
    shape = re.search(r"Tensor \[([\d, ]*)\]", complaint)
    size = shape and math.prod(map(int, re.findall(r"\d+", shape[1])))
    stepped = stepped_since(_oldest(graph), every_trained_leaf())
    steps = [step for leaf, step in stepped.items() if size in (None, leaf.numel())]
    return max(steps, key=lambda step: step.time, default=None)


def stale_graph(owner: str, step: StepTime) -> GradtightError:
    return GradtightError(
        f"{owner}: the graph of this loss is stale, because {step.owner} stepped after the forward and changed "
        "weights that the gradient passes through. Compute the loss after that step, or take both gradients at "
        "the same weights with gt.minimize({updater: loss, ...})."
    )


def _crossings(graph: Graph, own: Collection[Tensor], weights: Iterable[Tensor]) -> Iterator[tuple[Tensor, Node]]:
    """Each weight with each node that uses it, and that the backward to `own` runs or recomputes."""
    path = graph.nodes_toward(own)
    recomputed = {region for node in path for region in _checkpoint_regions(node)}
    for leaf in weights:
        for node in _users(graph, leaf):
            if node in path or (recomputed and not recomputed.isdisjoint(_checkpoint_regions(node))):
                yield leaf, node


def _users(graph: Graph, leaf: Tensor) -> set[Node]:
    """The nodes that take this weight, or what it has become by casts, views and normalisation."""
    users, todo = set(), [(graph.leaves[leaf], leaf.numel())]
    while todo:
        weight, size = todo.pop()
        for node in graph.parents[weight]:
            if node not in users:
                users.add(node)
                if (new_size := _size_as_weight(node, size)) is not None:
                    todo.append((node, new_size))
    return users


def _size_as_weight(node: Node, size: int) -> int | None:
    """None if the node's output is no longer a weight: it has been applied to data, or has grown to a batch."""
    if isinstance(node, BackwardCFunction) or is_named_as_layer(node) or is_lookup(node):
        return None
    if only_rearranges(node):
        return size
    new_size = math.prod(output_shape(node))
    return new_size if new_size <= size else None


def _watch(hooks: ExitStack, node: Node, stepped: dict[Tensor, StepTime], owner: str) -> None:
    """Refuse if one of these weights gets gradient while this node is running."""
    running: list[object] = []

    def refuse(step: StepTime, _: Tensor) -> None:
        if running:
            raise stale_graph(owner, step)

    hooks.enter_context(node.register_prehook(running.append))
    hooks.enter_context(node.register_hook(lambda *_: running.clear()))
    for leaf, step in stepped.items():
        hooks.enter_context(leaf.register_hook(partial(refuse, step)))


def _oldest(graph: Graph) -> float:
    return min(map(sequence_nr, graph.children), default=math.inf)


def _checkpoint_regions(node: Node) -> list[object]:
    """A non-reentrant checkpoint gives all that its region saves one hook, which recomputes the whole region."""
    hooks = [slot.unpack_hook for _, slot in saved_slots(node)]
    return [hook for hook in hooks if getattr(hook, "__module__", None) == torch.utils.checkpoint.__name__]
