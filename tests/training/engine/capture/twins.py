"""One program, run with capture and without."""

import copy
import random
import warnings
from types import SimpleNamespace

import numpy as np
import torch

import gradtight as gt
from tests.training.zoo import WIDTH, ZOO

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WARM_UP = 3  # batches of a kind before its first replay


def fused(parameters):
    return torch.optim.AdamW(parameters, lr=0.02, fused=True)


class Program:
    """A GAN. A test changes its attributes before `build`, and acts on it between the batches."""

    def __init__(self, network="plain", optimizer=fused, batches=10):
        torch.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        make = ZOO.get(network, network)
        self.G, self.D = make().to(DEVICE), make().to(DEVICE)
        self.opt_g, self.opt_d = optimizer(self.G.parameters()), optimizer(self.D.parameters())
        self.batches = [{"real": torch.randn(8, WIDTH, device=DEVICE)} for _ in range(batches)]
        self.adjust = lambda loss: loss
        self.before_batch = lambda step: None
        self.d_options, self.g_options, self.engine_options, self.more_phases = {}, {}, {}, list

    def generate(self, batch):
        return self.G(torch.randn_like(batch["real"]))

    def d_loss(self, batch, fake):
        return {
            "real": (self.D(batch["real"]).float() - 1).square().mean(),
            "fake": self.D(fake).float().square().mean(),
        }

    def g_loss(self, batch, fake):
        loss = self.adjust((self.D(fake).float() - 1).square().mean())
        return gt.Loss(loss, metrics={"spread": fake.std(), "rows": fake.sum(1)})

    def penalty(self, batch, fake):
        real = batch["real"].detach().requires_grad_()
        (slope,) = self.d.grad(self.D(real).sum(), [real], create_graph=True)
        return slope.square().mean()

    def build(self, capture):
        self.d, self.g = gt.Updater(self.opt_d, **self.d_options), gt.Updater(self.opt_g, **self.g_options)
        phases = [gt.Phase("d", self.d, self.d_loss), *self.more_phases(), gt.Phase("g", self.g, self.g_loss)]
        modules = {"G": self.G, "D": self.D}
        self.engine = gt.Engine(phases, forward=self.generate, modules=modules, capture=capture, **self.engine_options)
        return self.engine

    def state(self):
        holders = [
            self.G,
            self.D,
            self.d,
            self.g,
            *(each for each in self.engine.callbacks if isinstance(each, gt.EMA)),
        ]
        generators = [torch.get_rng_state(), random.random(), np.random.rand(), torch.rand(3, device=DEVICE)]
        return [copy.deepcopy([each.state_dict() for each in holders]), generators]


def run(program, capture):
    engine, updates = program.build(capture), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step, batch in enumerate(program.batches):
            program.before_batch(step)
            updates.append(engine.step(batch))
    ours = [each for each in caught if each.category is gt.GradtightWarning]
    return SimpleNamespace(
        program=program,
        replays=engine.replays,
        result=[updates, program.state(), [str(each.message) for each in ours if "capture" not in str(each.message)]],
        warnings=[each for each in ours if "capture" in str(each.message)],
    )


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        if actual.dtype != expected.dtype or not torch.equal(actual, expected):
            torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, gt.Update):
        assert_equal(*([getattr(each, name) for name in gt.Update.__slots__] for each in (actual, expected)))
    elif isinstance(expected, dict):
        assert_equal(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(actual, expected, strict=True):
            assert_equal(*pair)
    else:
        assert actual == expected


def twins(change=lambda program: None, **options):
    """The captured run, which has been found to equal the eager one bit for bit."""
    runs = []
    for capture in (False, True):
        change(program := Program(**options))
        runs.append(run(program, capture))
    assert_equal(runs[1].result, runs[0].result)
    assert runs[0].replays == 0
    return runs[1]


def replays(change=lambda program: None, **options):
    """Of a program that capture has nothing against."""
    captured = twins(change, **options)
    assert [str(each.message) for each in captured.warnings] == []
    return captured.replays
