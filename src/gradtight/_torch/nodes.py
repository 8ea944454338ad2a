"""Reading and walking the nodes of an autograd graph. Little of what a node knows has a public name."""

import inspect
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import lru_cache
from operator import methodcaller
from typing import Any, TypeVar

from torch import Tensor

from gradtight._torch.check import alias, moved, require

Node = Any  # torch.autograd.graph.Node does not declare what its many subclasses have
Edge = tuple[Node, int]  # a node, and which of its outputs
Shape = tuple[int, ...]
Vertex = TypeVar("Vertex", bound=Hashable)

# A product stands for all built-in nodes, which are generated from one template.
require(
    *(
        f"torch._C._functions.MulBackward0.{name}"
        for name in ("_sequence_nr", "_input_metadata", "_saved_other", "_raw_saved_other")
    ),
    "torch.autograd.function.InplaceFunction._backward_cls._forward_cls",
)
_REQUIRED = object()

# The type of a leaf's node.
AccumulateGrad = alias("torch._C._functions.AccumulateGrad")
# The node's place in the order in which its thread made nodes.
sequence_nr: Callable[[Node], int] = methodcaller("_sequence_nr")


def node_of(tensor: Tensor) -> Node | None:
    """Torch refuses the `grad_fn` of some views that were changed in place, as an Embedding's padding row is."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def is_leaf(node: Node) -> bool:
    return type(node) is AccumulateGrad


def input_edges(node: Node) -> list[Edge]:
    """The inputs of the node's operation that have a gradient."""
    return [edge for edge in node.next_functions if edge[0] is not None]


def input_nodes(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def walk(roots: Iterable[Vertex], neighbours: Callable[[Vertex], Iterable[Vertex]] = input_nodes) -> Iterator[Vertex]:
    """The roots and all that they lead to, each once, nearest first. Graphs are too deep to recurse on."""
    queue, seen = list(roots), set()
    for vertex in queue:  # it grows as the walk goes on
        if vertex not in seen:
            seen.add(vertex)
            yield vertex
            queue += neighbours(vertex)


def inputs_first(roots: Iterable[Node], done: Callable[[Node], bool] = lambda _: False) -> dict[Node, list[Node]]:
    """Each node with its input nodes, after all that those lead to. The walk stops at nodes that are `done`."""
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


def output_shape(node: Node, output: int = 0) -> Shape:
    """A nested tensor has no shape, and counts as empty."""
    metadata = node._input_metadata[output]  # an output of the operation is an input of its backward
    return (0,) if metadata.is_nested_tensor else tuple(metadata.shape)


def output_shapes(node: Node) -> list[Shape]:
    """A nested tensor has no shape, and counts as a scalar."""
    return [() if output.is_nested_tensor else tuple(output.shape) for output in node._input_metadata]


def is_scalar(node: Node) -> bool:
    return all(math.prod(shape) == 1 for shape in output_shapes(node))


def function_of(node: Node) -> Any:
    """The `autograd.Function` that made a node, or None for a built-in one."""
    return getattr(node, "_forward_cls", None)


def backward_code(function: Any) -> object:
    """The same for a Function that is defined anew at each call."""
    return getattr(inspect.unwrap(function.backward), "__code__", function)


def saved(node: Node, name: str, default: Any = _REQUIRED) -> Any:
    """The argument or result that a built-in node keeps under this name, such as "dim" or "target"."""
    value = getattr(node, f"_saved_{name}", default)
    if value is _REQUIRED:
        raise moved(f"{type(node).__name__}._saved_{name}")
    return value


def saved_slots(node: Node) -> Iterator[tuple[str, Any]]:
    """Each `SavedTensor` by name. Unlike `saved`, this neither checks versions nor makes a checkpoint run again."""
    kind: type = type(node)
    for name in _slot_names(kind):
        try:
            slots = getattr(node, name)
        except RuntimeError:  # its backward has run
            continue
        for index, slot in enumerate(slots if isinstance(slots, tuple) else [slots]):
            if slot is not None:
                yield name.removeprefix("_raw_saved_") + str(index or ""), slot


def saved_tensors(node: Node) -> dict[str, Tensor]:
    """The tensors that a node keeps for its backward, unless it has run or a hook has packed them away."""
    return {name: data for name, slot in saved_slots(node) if isinstance(data := getattr(slot, "data", None), Tensor)}


@lru_cache(1024)
def _slot_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
