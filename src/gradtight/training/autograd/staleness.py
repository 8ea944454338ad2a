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

from gradtight.errors import GradtightError
from gradtight.training.autograd.clocks import nodes_on_our_clock, time_of
from gradtight.training.autograd.graph import Graph, Node
from gradtight.training.autograd.nodes import output_shape
from gradtight.training.autograd.steps import Step, every_trained_leaf, stepped_since

_IS_LAYER = re.compile(r"mm|conv|embedding|(batch|layer|group|rms)norm|rnn|lstm|linear", re.I)
_APPLIES_WEIGHTS = re.compile(f"{_IS_LAYER.pattern}|index|gather", re.I)
_REARRANGES = re.compile(r"Expand|Repeat|(Unsafe)?View|Reshape|Clone|Transpose|Permute|(Uns|S)queeze|ToCopy")


def weights_crossed(graph: Graph, own: Collection[Tensor]) -> set[Tensor]:
    """The weights that the gradient passes through on its way to `own`, those included."""
    visible = {leaf for leaf, _ in _crossings(graph, own, graph.leaves)}
    return visible.union(*(graph.reentrant.get(node, ()) for node in graph.nodes_toward(own)))


def refuse_if_stale(graph: Graph, own: Collection[Tensor], owner: str) -> None:
    if not (stepped := stepped_since(_age(graph), graph.leaves)):
        return
    # Part of a graph is often older than a step (G's forward, and D's step), but seldom holds its weights.
    last = max(step.time for step in stepped.values())
    held = {child for node, below in graph.children.items() if time_of(node) < last for child, _ in below}
    if not (suspects := [leaf for leaf in stepped if graph.leaves[leaf] in held]):
        return
    stale = {
        node: stepped[leaf] for leaf, node in _crossings(graph, own, suspects) if time_of(node) < stepped[leaf].time
    }
    if stale and (certain := nodes_on_our_clock(graph).intersection(stale)):
        raise stale_graph(owner, stale[max(certain, key=time_of)])


@contextmanager
def refusing_stale_recomputation(graph: Graph, owner: str) -> Iterator[None]:
    """Stop the backward if a reentrant node turns out to recompute with weights that were stepped after it ran."""
    with ExitStack() as hooks:
        for node, hidden in graph.reentrant.items():
            if stepped := stepped_since(time_of(node), hidden):
                _watch(hooks, node, stepped, owner)
        yield


def has_layers_from(graph: Graph, times: range) -> bool:
    """Whether weights were applied to data, on the way to this graph's tensors, at these times."""
    found = [node for node in graph.children if time_of(node) in times and _IS_LAYER.search(node.name())]
    return bool(found) and not nodes_on_our_clock(graph).isdisjoint(found)


def step_behind(complaint: str, graph: Graph) -> Step | None:
    """The latest step since the forward that changed a weight like the tensor that torch complains of."""
    shape = re.search(r"Tensor \[([\d, ]*)\]", complaint)
    size = shape and math.prod(map(int, re.findall(r"\d+", shape[1])))
    stepped = stepped_since(_age(graph), every_trained_leaf())
    steps = [step for leaf, step in stepped.items() if size in (None, leaf.numel())]
    return max(steps, key=lambda step: step.time, default=None)


def stale_graph(owner: str, step: Step) -> GradtightError:
    return GradtightError(
        f"{owner}: the graph of this loss is stale, because {step.owner} stepped after the forward and changed "
        "weights that the gradient passes through. Compute the loss after that step, or take both gradients at "
        "the same weights with gt.minimize({updater: loss, ...})."
    )


def _crossings(graph: Graph, own: Collection[Tensor], weights: Iterable[Tensor]) -> Iterator[tuple[Tensor, Node]]:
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
    if isinstance(node, BackwardCFunction) or _APPLIES_WEIGHTS.search(node.name()):
        return None
    if _REARRANGES.match(node.name()):
        return size
    new_size = math.prod(output_shape(node))
    return new_size if new_size <= size else None


def _watch(hooks: ExitStack, node: Node, stepped: dict[Tensor, Step], owner: str) -> None:
    running: list[object] = []

    def refuse(step: Step, _: Tensor) -> None:
        if running:
            raise stale_graph(owner, step)

    hooks.enter_context(node.register_prehook(running.append))
    hooks.enter_context(node.register_hook(lambda *_: running.clear()))
    for leaf, step in stepped.items():
        hooks.enter_context(leaf.register_hook(partial(refuse, step)))


def _age(graph: Graph) -> float:
    return min(map(time_of, graph.children), default=math.inf)


def _checkpoint_regions(node: Node) -> list[object]:
    """A non-reentrant checkpoint gives all that its region saves one hook, which recomputes the whole region."""
    fields = [getattr(node, name) for name in dir(node) if name.startswith("_raw_saved_")]
    saved = [each for field in fields for each in (field if isinstance(field, tuple) else [field]) if each]
    hooks = [each.unpack_hook for each in saved]
    return [hook for hook in hooks if getattr(hook, "__module__", None) == torch.utils.checkpoint.__name__]
