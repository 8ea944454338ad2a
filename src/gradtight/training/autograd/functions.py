"""Custom autograd Functions compute every gradient that their forward could need, whatever `inputs=` says."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import Tensor

from gradtight.training.autograd.graph import Graph


@contextmanager
def asking_only_for(leaves: Collection[Tensor], graph: Graph) -> Iterator[None]:
    """Inside, each Function's `needs_input_grad` names only the inputs that lead to these leaves."""
    wanted = graph.nodes_toward(leaves).union(graph.leaves[leaf] for leaf in leaves)
    asked = {node: node.needs_input_grad for node in graph.functions if node in wanted}
    for node, needs in asked.items():
        children = [child for child, _ in node.next_functions if child is not None]
        if len(children) == sum(needs):
            is_wanted = (child in wanted for child in children)
            node.needs_input_grad = tuple(need and next(is_wanted) for need in needs)
    try:
        yield
    finally:
        for node, needs in asked.items():
            node.needs_input_grad = needs
