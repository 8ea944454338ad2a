import torch

from gradtight.audit.observer.node_paths import NodePaths


def graph(inner):
    weight = torch.ones(3, requires_grad=True)
    first, second = inner(weight * 2), weight.exp()
    loss = (first.tanh() + second * first).sum()
    return [loss.grad_fn], [first.grad_fn, loss.grad_fn, second.grad_fn]


def test_nodes_are_found_again_only_in_a_like_graph():
    paths = NodePaths(*graph(torch.sqrt))
    roots, nodes = graph(torch.sqrt)
    assert paths.follow(roots) == nodes
    assert paths.follow(graph(torch.log)[0]) is None
    assert paths.follow([]) is None
