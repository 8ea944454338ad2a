"""What a built-in autograd node says of the operation that made it. None of this has a public name."""

import math
from collections.abc import Collection, Iterator
from functools import lru_cache

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from gradtight._torch.nodes import AccumulateGrad, Node

Shape = tuple[int, ...]

# With an operand that has no gradient, these apply weights to data. Mv and Dot are left out: spectral norm uses them.
_PRODUCTS = {"Mm", "Addmm", "Bmm", "Baddbmm", "Linear"}
_LOOKUPS = ("Conv", "Embedding", "Index", "Gather", "Native", "Cudnn", "Mkldnn", "Miopen", "Mps", "Lstm", "NllLoss")


def operation(node: Node) -> str:
    """Such as "Mul", for a MulBackward0."""
    return _operation_of(node.__class__)


@lru_cache(1024)
def _operation_of(kind: type) -> str:
    return "" if issubclass(kind, BackwardCFunction) else kind.__name__.rpartition("Backward")[0]


def output_shape(node: Node, output: int = 0) -> Shape:
    metadata = node._input_metadata[output]
    return (0,) if metadata.is_nested_tensor else tuple(metadata.shape)


def input_shape(node: Node) -> Shape:
    """That of the first input that has a gradient."""
    return next((output_shape(*edge) for edge in node.next_functions if edge[0] is not None), ())


def inputs(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def has_scalar_inputs(node: Node) -> bool:
    return all(math.prod(output_shape(*edge)) == 1 for edge in node.next_functions if edge[0] is not None)


def constant_of(node: Node) -> Tensor | float | None:
    """The operand without gradient of a product or a quotient, if there is one."""
    edges = node.next_functions
    if len(edges) == 1 or edges[1][0] is None:
        return node._saved_other  # type: ignore[no-any-return]
    return node._saved_self if edges[0][0] is None else None


def signed(number: int) -> int:
    """A node gives a negative index or dimension as an unsigned number."""
    return number - 2**64 if number >= 2**63 else number


def trunk(node: Node, length: int) -> Iterator[Node]:
    """The nodes below this one that hold the data: each time the first of the largest inputs."""
    for _ in range(length):
        edges = [edge for edge in node.next_functions if edge[0] is not None]
        if not edges:
            return
        if len(edges) == 1:
            node = edges[0][0]
        elif operation(node) == "Addmm" and node.next_functions[1][0] is not None:
            node = node.next_functions[1][0]
        else:
            node = max(edges, key=lambda edge: math.prod(output_shape(*edge)))[0]
        yield node


def depends_on_data(node: Node, weights: Collection[Tensor]) -> bool:
    """False for what is computed from weights alone, such as a penalty on their size."""
    todo, seen = [node], {node}
    while todo:
        node = todo.pop()
        if _takes_data(node, weights):
            return True
        new = [child for child in inputs(node) if child not in seen]
        seen.update(new)
        todo += new
    return False


def _takes_data(node: Node, weights: Collection[Tensor]) -> bool:
    if type(node) is AccumulateGrad:
        return not isinstance(node.variable, nn.Parameter) and node.variable not in weights
    name, edges = operation(node), [edge for edge in node.next_functions if edge[0] is not None]
    if name.startswith(_LOOKUPS):
        return True
    if isinstance(node, BackwardCFunction):
        return not type(node).__module__.startswith("torch.distributed.tensor")
    if name == "Expand" or name == "Repeat":
        return math.prod(output_shape(node)) > math.prod(input_shape(node))
    if len(edges) == len(node.next_functions):
        return False
    # A weight that is broadcast against a constant, as in `x - mean`, has met a batch.
    return name in _PRODUCTS or (
        bool(output_shape(node)) and all(output_shape(node) != output_shape(*e) for e in edges)
    )
