"""An Engine's step grows in proportion to its optimizers. Work is counted in lines of Python that run."""

import sys

import pytest
import torch
from torch import nn

import gradtight as gt


def engine_with(count, way):
    nets = nn.ModuleList(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)) for _ in range(count))
    phases = []
    for index, net in enumerate(nets):
        optimizer = torch.optim.SGD(net.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
        updater = gt.Updater(optimizer, scheduler=scheduler, scheduler_interval="batch")
        if way == "shared":
            phases.append(gt.Phase(str(index), updater, lambda _, outputs, index=index: outputs[index].mean()))
        else:
            phases.append(gt.Phase(str(index), updater, lambda x, net=net: net(x).mean()))
    options = {
        "plain": {},
        "shared": {"forward": lambda x: [net(x) for net in nets]},
        "microbatches": {"microbatches": 2, "callbacks": [gt.EMA(nets)]},
    }
    return gt.Engine(phases, modules={"nets": nets}, **options[way])


def lines_of_a_step(engine):
    lines = 0

    def count(*_):
        nonlocal lines
        lines += 1
        return count

    engine.step(batch := torch.randn(4, 2))
    tracer = sys.gettrace()
    sys.settrace(count)
    try:
        engine.step(batch)
    finally:
        sys.settrace(tracer)
    return lines


@pytest.mark.parametrize("way", ["plain", "shared", "microbatches"])
def test_four_times_the_optimizers_are_four_times_the_work(way):
    assert lines_of_a_step(engine_with(80, way)) < 4.1 * lines_of_a_step(engine_with(20, way))
