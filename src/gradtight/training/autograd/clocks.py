"""Which nodes' numbers can be compared with a step's.

Each thread numbers its own nodes, and an accelerator runs backwards on a thread of its own, which therefore makes the
nodes of a gradient penalty. A node does not say which thread made it.
"""

from operator import methodcaller
from threading import get_ident

import torch

from gradtight.training.autograd.graph import Graph, Node
from gradtight.training.autograd.steps import now

time_of = methodcaller("_sequence_nr")  # no public name

# A backward with create_graph also makes nodes that no loss keeps, so the other thread's clock has run on by a few
# times the graph's size since it made the oldest node that the graph holds.
_NODES_MADE_FOR_EACH_KEPT = 4


def nodes_on_our_clock(graph: Graph) -> set[Node]:
    """Those that this thread made. None are, if the program has built the graph on several threads of its own."""
    ours = set(graph.children)
    for device in {leaf.device for leaf in graph.leaves}:
        if (latest := _clock_of_backward(device)) is not None:
            recent = range(latest - _NODES_MADE_FOR_EACH_KEPT * len(graph.children), latest)
            ours = {node for node in ours if time_of(node) not in recent}
    pairs = ((node, child) for node in ours for child, _ in graph.children[node] if child in ours)
    return ours if all(time_of(child) < time_of(node) for node, child in pairs) else set()


def _clock_of_backward(device: torch.device) -> int | None:
    """Of the thread that runs this device's backwards, or None if that is the caller's."""
    readings = []
    with torch.enable_grad():
        leaf = torch.zeros((), device=device, requires_grad=True)
        output = -leaf
    output.register_hook(lambda _: readings.append((get_ident(), now())))
    torch.autograd._engine_run_backward(
        (output,), (torch.ones_like(output),), False, False, (leaf,), allow_unreachable=True, accumulate_grad=False
    )
    thread, time = readings[0]
    return None if thread == get_ident() else int(time)
