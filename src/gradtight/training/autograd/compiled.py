"""Which inputs of a compiled region lie behind one of its outputs.

`torch.compile` makes a whole region one autograd node, which hands zeros to the parameters behind an unused
output where eager torch hands them nothing; weight decay and momentum then move them. Only the region's
backward graph says which those are, and torch has no public way to it.
"""

from typing import Any
from weakref import WeakKeyDictionary

_inputs_by_output: WeakKeyDictionary[type, dict[int, set[int]]] = WeakKeyDictionary()


def is_compiled(node: Any) -> bool:
    return hasattr(node._forward_cls, "_aot_id")


def edges_from(node: Any, output: int) -> list[tuple[Any, int]]:
    """Those of the node's edges that gradient arriving at this output can take; all, if that is unknown."""
    function = node._forward_cls
    if function not in _inputs_by_output:
        _inputs_by_output[function] = _trace_dependence(function, len(node.needs_input_grad))
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    behind = _inputs_by_output[function].get(output)
    if behind is None:
        return edges
    inputs = [index for index, needed in enumerate(node.needs_input_grad) if needed]
    return [edge for edge, index in zip(edges, inputs, strict=True) if index in behind]


def _trace_dependence(function: Any, input_count: int) -> dict[int, set[int]]:
    info, metadata = function._lazy_backward_info, function.metadata
    if info is None or function.maybe_subclass_metadata is not None:
        return {}
    graph = (info.bw_module if hasattr(info, "bw_module") else info.bw_module_fn()).graph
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
    after, todo = set(), [tangent]
    while todo:
        if (operation := todo.pop()) not in after:
            after.add(operation)
            todo += operation.users
    return {index for index, gradient in enumerate(gradients) if gradient in after}
