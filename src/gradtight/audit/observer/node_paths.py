"""Finding a few nodes again in the next graph of the same shape, without a walk of it all."""

from collections.abc import Sequence

from gradtight._torch.nodes import Node


class NodePaths:
    """The shortest ways from a graph's roots to some of its nodes. It keeps no node alive."""

    def __init__(self, roots: Sequence[Node], nodes: Sequence[Node]) -> None:
        # Each node's parent and its place among that one's inputs, nearest first.
        reached: dict[Node, tuple[Node, int]] = {root: (None, index) for index, root in enumerate(roots)}
        queue, missing = list(reached), set(nodes).difference(reached)
        for parent in queue:  # it grows as the walk goes on
            if not missing:
                break
            for index, (child, _) in enumerate(parent.next_functions):
                if child is not None and child not in reached:
                    reached[child] = parent, index
                    queue.append(child)
                    missing.discard(child)
        needed = set(nodes)
        for node in reversed(queue):
            if node in needed:
                needed.add(reached[node][0])
        numbers = {node: number for number, node in enumerate(node for node in queue if node in needed)}
        self._steps = [(numbers.get(reached[node][0]), reached[node][1], type(node)) for node in numbers]
        self._ends = [numbers[node] for node in nodes]

    def follow(self, roots: Sequence[Node]) -> list[Node] | None:
        """The nodes in their places; None if this graph differs on the way."""
        found: list[Node] = []
        for parent, index, kind in self._steps:
            inputs = roots if parent is None else [child for child, _ in found[parent].next_functions]
            if index >= len(inputs) or type(inputs[index]) is not kind:
                return None
            found.append(inputs[index])
        return [found[number] for number in self._ends]
