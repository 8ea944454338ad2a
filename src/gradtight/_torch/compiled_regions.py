"""Which inputs of a compiled region lie behind one of its outputs.

`torch.compile` makes a whole region one autograd node, which hands zeros to the parameters behind an unused
output where eager torch hands them nothing; weight decay and momentum then move them. Only the region's
backward graph says which those are, and torch has no public way to it.
"""

from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.fx import Node as FxNode
from torch.fx.node import map_arg

from gradtight._torch import node_kinds
from gradtight._torch.check import guarded
from gradtight._torch.nodes import Edge, Node, function_of, input_edges, walk

_REDUCTION, _TOTAL_WEIGHT = 4, 6  # among the arguments of aten.nll_loss_backward
_MEAN = 1  # at::Reduction

_divisors: WeakKeyDictionary[type, list[Any]] = WeakKeyDictionary()
_inputs_by_output: WeakKeyDictionary[type, dict[int, set[int]]] = WeakKeyDictionary()


def is_compiled(node: Node) -> bool:
    """Not so the node that a region leaves in a gradient's graph, which does nothing but refuse its backward."""
    return node_kinds.operation(node) == "CompiledFunction"


def edges_from(node: Node, output: int) -> list[Edge]:
    """Those of the node's edges that gradient arriving at this output can take; all, if that is unknown."""
    function = function_of(node)
    if function not in _inputs_by_output:
        _inputs_by_output[function] = _trace_dependence(function, len(node.needs_input_grad))
    edges = input_edges(node)
    behind = _inputs_by_output[function].get(output)
    if behind is None:
        return edges
    inputs = [index for index, needed in enumerate(node.needs_input_grad) if needed]
    return [edge for edge, index in zip(edges, inputs, strict=True) if index in behind]


def divisors_in(node: Node) -> list[tuple[float, bool]]:
    """The counts by which the region divides a loss's gradient, each with whether it is other than a batch's size."""
    function = function_of(node)
    if function not in _divisors:
        _divisors[function] = _trace_divisors(function)
    if not _divisors[function]:
        return []
    saved = node.saved_tensors
    # A count is held against the labels or masks, if it saved any: it may equal another tensor's size by chance.
    arrays = [each for each in saved if each.dim()]
    labels = {each.numel() for each in arrays if not each.is_floating_point()}
    sizes = labels or {size for each in arrays for size in (each.numel(), len(each))}
    known = dict(zip(_tensor_arguments(_divisors[function][0].graph), saved, strict=False))  # they come first
    counts = []
    for divisor in _divisors[function]:
        with suppress(KeyError):  # it depends on the gradient or on a symbolic size, and is no count of elements
            counts.append(float(_evaluate(divisor, known)))
    return [(count, count not in sizes) for count in counts]


@guarded
def _backward_graph(function: Any) -> Any:
    info = function._lazy_backward_info
    if info is None or function.maybe_subclass_metadata is not None:
        return None
    return (info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()).graph


def _is_from_gradient(operation: Any) -> bool:
    """Whether it is the gradient of a scalar output, perhaps scaled."""
    if not isinstance(operation, FxNode):
        return False
    return operation.name.startswith("tangents") or any(map(_is_from_gradient, _scalar_inputs(operation)))


def _scalar_inputs(operation: Any) -> list[Any]:
    return [each for each in operation.all_input_nodes if getattr(each.meta.get("val"), "ndim", None) == 0]


def _tensor_arguments(graph: Any) -> list[Any]:
    return [each for each in graph.find_nodes(op="placeholder") if isinstance(each.meta.get("val"), Tensor)]


def _evaluate(operation: Any, known: dict[Any, Any]) -> Any:
    """The backward may count a mask's elements again instead of saving their number."""
    if operation.op == "call_function" and operation not in known:
        arguments, options = map_arg((operation.args, operation.kwargs), lambda each: _evaluate(each, known))
        known[operation] = operation.target(*arguments, **options)
    return known[operation]


def _trace_divisors(function: Any) -> list[Any]:
    """The operations of the backward graph whose results a loss's gradient is divided by."""
    if (graph := _backward_graph(function)) is None:
        return []
    divisors = []
    for operation in graph.nodes:
        name = str(operation.target)
        if name.startswith("aten.nll_loss") and "backward" in name and operation.args[_REDUCTION] == _MEAN:
            divisors.append(operation.args[_TOTAL_WEIGHT])
        elif name == "aten.div.Tensor" and not operation.meta["val"].dim() and _is_from_gradient(operation.args[0]):
            divisors.append(operation.args[1])
    return [each for each in divisors if isinstance(each, FxNode) and isinstance(each.meta.get("val"), Tensor)]


def _trace_dependence(function: Any, input_count: int) -> dict[int, set[int]]:
    graph, metadata = _backward_graph(function), function.metadata
    if graph is None:
        return {}
    tangents = [each for each in graph.find_nodes(op="placeholder") if each.name.startswith("tangents")]
    outputs = [description.output for description in metadata.traced_tangents_descs]
    gradients = graph.output_node().args[0]
    if len(tangents) != len(outputs) or len(gradients) != input_count:
        return {}
    # The node's first outputs are the inputs that the region changed in place.
    first = metadata.num_mutated_inp_runtime_indices
    return {
        first + output.idx: _gradients_after(tangent, gradients)
        for tangent, output in zip(tangents, outputs, strict=True)
        if type(output).__name__ == "PlainAOTOutput"
    }


def _gradients_after(tangent: Any, gradients: list[Any]) -> set[int]:
    after = set(walk([tangent], lambda operation: operation.users))
    return {index for index, gradient in enumerate(gradients) if gradient in after}
