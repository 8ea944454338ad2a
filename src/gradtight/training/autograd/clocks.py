"""Which nodes' sequence numbers can be compared with an optimizer step's.

Each thread numbers its own nodes, and an accelerator runs backwards on a thread of its own, which therefore makes the
nodes of a gradient penalty. A node does not say which thread made it.
"""

from threading import get_ident

import torch

from gradtight._torch.autograd import RUN_BACKWARD, next_sequence_nr
from gradtight._torch.nodes import Node, sequence_nr
from gradtight.training.autograd.graph import Graph
from gradtight.training.watcher import unwatched

# A backward with create_graph also makes nodes that no loss keeps, so the other thread's clock has run on by a few
# times the graph's size since it made the oldest node that the graph holds.
_NODES_MADE_FOR_EACH_KEPT = 4


def nodes_on_our_clock(graph: Graph) -> set[Node]:
    """Those that this thread made. None are, if the program has built the graph on several threads of its own."""
    ours = set(graph.children)
    for device in {leaf.device for leaf in graph.leaves}:
        with unwatched():
            latest = _clock_of_backward(device)
        if latest is not None:
            recent = range(latest - _NODES_MADE_FOR_EACH_KEPT * len(graph.children), latest)
            ours = {node for node in ours if sequence_nr(node) not in recent}
    pairs = ((node, child) for node in ours for child, _ in graph.children[node] if child in ours)
    return ours if all(sequence_nr(child) < sequence_nr(node) for node, child in pairs) else set()


def _clock_of_backward(device: torch.device) -> int | None:
    """Of the thread that runs this device's backwards, or None if that is the caller's."""
    readings = []
    with torch.enable_grad():
        leaf = torch.zeros((), device=device, requires_grad=True)
        output = -leaf
    output.register_hook(lambda _: readings.append((get_ident(), next_sequence_nr())))
    # Below `autograd.grad`, which a framework or a function mode may have taken over.
    getattr(torch.autograd, RUN_BACKWARD)(
        (output,), (torch.ones_like(output),), False, False, (leaf,), allow_unreachable=True, accumulate_grad=False
    )
    thread, time = readings[0]
    return None if thread == get_ident() else int(time)
