"""Seeing which networks run must change nothing about how they run."""

import gc
import weakref

import pytest
import torch
from torch import nn

import gradtight as gt
from gradtight.training.calls import watching


class Breaks(nn.Module):
    def forward(self, x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()


def test_only_outermost_calls_are_seen_and_an_exception_hides_no_later_one():
    net, seen = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), []
    with watching(lambda network, *_: seen.append(network)):
        with pytest.raises(RuntimeError):
            net(torch.ones(3))
        net[1](torch.ones(2))
    net(torch.ones(2))
    assert seen == [net, net[1]]


@pytest.mark.parametrize("way", ["wrapper", "in place", "function"])
@pytest.mark.parametrize(("middle", "count"), [(nn.Tanh, 1), (Breaks, None)])
def test_compiled_graphs_are_those_of_plain_torch(way, middle, count, monkeypatch):
    def graphs():
        torch.compiler.reset()
        net, found, seen = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), middle()), [], []

        def backend(graph, _):
            found.append(sum(node.op.startswith("call") for node in graph.graph.nodes))
            return graph

        run = net if way == "wrapper" else lambda x: net(x)
        if way == "in place":
            net.compile(backend=backend)
        else:
            run = torch.compile(run, backend=backend, fullgraph=count == 1)
        with watching(lambda network, *_: seen.extend(network.modules())):
            for _ in range(3):
                run(torch.randn(4, 2))
        return found, net[1] in seen

    watched, was_seen = graphs()
    monkeypatch.setattr(nn.Module, "__call__", nn.Module._wrapped_call_impl)
    assert was_seen and watched == graphs()[0]


def test_a_network_that_has_run_is_not_kept_alive():
    gt.Updater(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    net = nn.BatchNorm1d(2)
    net(torch.randn(4, 2))
    reference = weakref.ref(net)
    del net
    gc.collect(0)
    assert reference() is None
