"""What kinds of node autograd's graph is made of."""

import inspect
import math
import re
from functools import cache, lru_cache
from typing import Any

from torch import Tensor

Node = Any
"""A `torch.autograd.graph.Node`, whose annotations leave out most of what it has."""

# What the tracer notes in a node's metadata.
SITE, TAPPED, OPERANDS = "gradtight.site", "gradtight.tapped", "gradtight.operands"

SUMS = frozenset({"Add", "Sub", "Rsub", "Stack", "Cat"})
_RESHAPES = frozenset({"Neg", "Mean", "Sum", "ToCopy", "View", "Squeeze", "Unsqueeze", "Clone", "Alias"})
_LAYER = re.compile(
    r"Addmm|Mm$|Bmm|Baddbmm|Addbmm|Conv|SlowConv|Embedding|Linear|Trilinear|Native|Mkldnn|Cudnn|Miopen"
    r"|Thnn|Lstm|Compiled|Checkpoint"
)


# What a Function from outside torch goes by. Its class may be called `Round` or `Add`, and do anything.
_CUSTOM = "Function"


@lru_cache(maxsize=1024)
def _operation(kind: type) -> str:
    function = function_of(kind)
    if function and not function.__module__.startswith("torch."):
        return _CUSTOM
    return re.sub(r"Backward\d*$", "", kind.__name__)


def operation(node: Node) -> str:
    """The name of the operation that a node differentiates: `Sqrt` for `SqrtBackward0`."""
    kind: type = type(node)
    return _operation(kind)


def function_of(node: Node) -> Any:
    """The `autograd.Function` that made a node, if one did."""
    # Private: a Function's nodes name it here only.
    return getattr(node, "_forward_cls", None)


def backward_code(function: Any) -> object:
    """The same for a Function that is defined anew at each call."""
    return getattr(inspect.unwrap(function.backward), "__code__", function)


def is_custom(node: Node) -> bool:
    return operation(node) == _CUSTOM


def label(node: Node) -> str:
    """What a report calls the node's operation."""
    return str(function_of(node).__name__) if is_custom(node) else operation(node).lower()


def shapes(node: Node) -> list[tuple[int, ...]]:
    # Private: the shapes of the tensors that a node made.
    return [() if output.is_nested_tensor else tuple(output.shape) for output in node._input_metadata]


def is_scalar(node: Node) -> bool:
    return all(math.prod(shape) == 1 for shape in shapes(node))


def edges(node: Node) -> list[Node]:
    return [child for child, _ in node.next_functions if child is not None]


def is_leaf(node: Node) -> bool:
    return type(node).__name__ == "AccumulateGrad"


def is_linear(node: Node) -> bool:
    """It only adds, averages or weights its inputs, as the last steps of a loss do."""
    name = operation(node)
    if name == "Mul":
        return len(edges(node)) == 1
    if name == "Div":
        return len(edges(node)) == 1 and node.next_functions[0][0] is not None
    return name in SUMS or name in _RESHAPES


def is_layer(node: Node) -> bool:
    """It applies weights to data, so what comes out of it is no longer a weight."""
    if not is_custom(node):
        return _LAYER.match(operation(node)) is not None
    # A quantiser or a mask gives a weight back in its own shape. A layer also takes data, and gives another shape.
    given = [shapes(child)[index] for child, index in node.next_functions if child is not None]
    return len(given) < len(node.next_functions) and shapes(node)[0] not in given


def saved(node: Node) -> dict[str, Tensor]:
    """The tensors that a node keeps for its backward, unless it has run or a hook has packed them away."""
    kind: type = type(node)
    found = {}
    # Private: unlike `_saved_*`, these neither check versions nor make a checkpoint compute again.
    for name in _saved_names(kind):
        try:
            raw = getattr(node, name)
        except RuntimeError:
            continue
        for index, item in enumerate(raw if isinstance(raw, tuple) else (raw,)):
            if isinstance(tensor := getattr(item, "data", None), Tensor):
                found[name.removeprefix("_raw_saved_") + str(index or "")] = tensor
    return found


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
