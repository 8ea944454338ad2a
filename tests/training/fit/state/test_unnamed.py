"""State that nobody named is resumed as an undisturbed run has it."""

import copy
import random

import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.runs import assert_same, batches, seed


class Pool:
    def __init__(self):
        self.count, self.items = 0, []

    def swap(self, item):
        self.count += 1
        self.items.append(item.detach())
        return self.items[random.randrange(self.count)]


def train(out, steps, judge_seed=0):
    seed(judge_seed)
    judge = nn.Linear(3, 3).requires_grad_(False)
    seed(0)
    net = nn.Sequential(nn.Linear(3, 3).requires_grad_(False), nn.BatchNorm1d(3), nn.Dropout(0.1), nn.Linear(3, 3))
    helpers = {"target": copy.deepcopy(net).requires_grad_(False), "pool": Pool()}
    own, mean, weight = torch.Generator().manual_seed(1), 0.0, 1.0
    optimizer = torch.optim.Adam(net.parameters(), 0.05)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)

    def loss(x):
        nonlocal mean, weight
        output = net(helpers["pool"].swap(x) + torch.rand(3, generator=own))
        mean, weight = 0.5 * mean + output.detach().mean(), 0.9 * weight
        return (judge(output) - weight * helpers["target"](x) - mean).square().mean()

    class Stages(gt.Callback):
        calls = 0

        def after_step(self, engine, phase):
            self.calls += 1
            scheduler.step()
            if self.calls == 2:
                net[0].requires_grad_()
                net[1].eval()
                net[2].p = 0.3
            if self.calls % 3 == 0:
                for slow, fast in zip(helpers["target"].parameters(), net.parameters(), strict=True):
                    slow.data.lerp_(fast.data, 0.5)

    engine = gt.Engine([gt.Phase("p", gt.Updater(optimizer), loss)], modules={"net": net}, callbacks=[Stages()])
    engine.fit(batches(), steps=steps, out=out, progress=False)
    return net.state_dict(), helpers["target"].state_dict()


def test_a_resume_equals_an_undisturbed_run(tmp_path):
    for steps in (1, 4, 5):
        train(tmp_path, steps)
    assert_same(train(tmp_path, 10), train(None, 10))


def test_a_frozen_network_is_compared_and_not_saved(tmp_path):
    train(tmp_path, 2)
    assert b"judge" not in (tmp_path / "checkpoints/step-00000002/rank-0.safetensors").read_bytes()
    with pytest.raises(gt.GradtightError, match="judge has other weights"):
        train(tmp_path, 3, judge_seed=1)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_function_keeps_its_last_bits(tmp_path):
    def run(out, steps, **options):
        seed(0)
        source = "def gate(x, y):\n    return (torch.tanh(x) * torch.sigmoid(y) + x / (1 + y * y)).pow(3) * x.exp()\n"
        net, gate = nn.Linear(3, 99), torch.jit.CompilationUnit(source).gate
        updater = gt.Updater(torch.optim.SGD(net.parameters(), 0.5))
        phase = gt.Phase("p", updater, lambda x: gate(net(x), net(x).cos()).mean())
        validate = (lambda: {"x": phase.loss(batches()[0])}) if options else None
        gt.Engine([phase], modules={"net": net}).fit(batches(), steps=steps, out=out, validate=validate)
        return net.state_dict()

    run(tmp_path, 3)
    assert_same([run(tmp_path, 5), run(None, 5, validates=True)], [run(None, 5)] * 2)
