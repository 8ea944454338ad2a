"""State that nobody named is resumed as an undisturbed run has it."""

import copy
import itertools
import random
from collections import defaultdict, deque

import numpy as np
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


class Queued(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.features, self.place = nn.Linear(3, 3), torch.rand(3, 3), 0
        self.register_buffer("queue", torch.zeros(4, 3), persistent=False)
        self.register_buffer("cache", None, persistent=False)

    def forward(self, x):
        if not self.place:
            self.cache = x.mean(0)
        self.queue[self.place % 4] = x[0]
        self.place += 1
        return self.body(x @ self.features) + self.queue.mean(0) * self.cache


def with_plain_data(out, steps, features_seed=0):
    seed(features_seed)
    net = Queued()
    recent, table, totals, log = deque(maxlen=5), np.zeros((9, 3), "f"), defaultdict(float), []
    notes, calls, averages, many = {"step": 0, "losses": []}, [0], {}, [torch.zeros(3) for _ in range(300)]

    class Weights:
        size = 0.0

    class Curriculum:
        scale = 1.0

        def __iter__(self):
            return (batch * self.scale for batch in batches())

    def growing(module, inputs, output):
        calls[0] += 1
        return output * calls[0]

    def loss(x):
        recent.extend(x)
        log.append(x)
        table[notes["step"] % 9] = x[0].numpy()
        value = (net(recent[0][None]) - torch.tensor(table.sum(0))).square().mean()
        totals["all"] += value.item()
        notes["step"] += 1
        notes["losses"].append(value.item())
        return value / totals["all"] + Weights.size * net.body.bias.sum()

    class Averaging(gt.Callback):
        def batch_end(self, *_):
            Weights.size += 0.1
            averages["bias"] = 0.5 * averages.get("bias", 0) + net.body.bias.detach()
            many[0].add_(averages["bias"])

        def epoch_end(self, engine, epoch):
            data.scale += 1

    net.body.register_forward_hook(growing)
    data, updater = Curriculum(), gt.Updater(torch.optim.Adam(net.parameters(), 0.05))
    engine = gt.Engine([gt.Phase("p", updater, loss)], modules={"net": net}, callbacks=[Averaging()])
    engine.fit(data, steps=steps, out=out, progress=False)
    return net.state_dict(), averages, many[0], len(log)


def test_plain_data_is_resumed_wherever_it_is_kept_but_for_a_log(tmp_path):
    for steps in (4, 7):
        with_plain_data(tmp_path, steps)
    assert_same(with_plain_data(tmp_path, 10), (*with_plain_data(None, 10)[:3], 3))


def test_a_layers_random_constant_must_be_the_same(tmp_path):
    with_plain_data(tmp_path, 2)
    with pytest.raises(gt.GradtightError, match="features has other weights"):
        with_plain_data(tmp_path, 3, features_seed=1)


def test_an_iterator_that_a_loss_reads_refuses_the_resume(tmp_path):
    def run(steps, **options):
        net, targets = nn.Linear(3, 3), itertools.cycle(batches(3))
        phase = gt.Phase("p", gt.Updater(torch.optim.SGD(net.parameters())), lambda x: (net(x) * next(targets)).mean())
        return gt.Engine([phase], modules={"net": net}).fit(batches(), steps=steps, out=tmp_path, **options)["step"]

    run(2)
    with pytest.raises(gt.GradtightError, match="targets could not be saved"):
        run(4)
    assert run(4, new_settings=True) == 4


def test_batches_that_the_network_makes_are_resumed(tmp_path):
    def run(out, steps):
        seed(0)
        net = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))

        class Rollouts:
            def __iter__(self):
                return (net(torch.randn(4, 3)).detach() for _ in range(3))

        phase = gt.Phase("p", gt.Updater(torch.optim.SGD(net.parameters(), 0.1)), lambda x: net(x).exp().mean())
        gt.Engine([phase], modules={"net": net}).fit(Rollouts(), steps=steps, out=out, progress=False)
        return net.state_dict()

    for steps in (3, 5):
        run(tmp_path, steps)
    assert_same(run(tmp_path, 8), run(None, 8))
