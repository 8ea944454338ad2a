"""Whatever an Engine is made of, a resumed run ends where an undisturbed one does."""

import random
from collections import Counter, deque, namedtuple
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler as schedules

import gradtight as gt
from tests.training.runs import (
    assert_same,
    batches,
    everything,
    fit,
    gan,
    hook,
    line,
    no_warnings,
    rows,
    weights,
)


def assert_resumes(make, out, loader=None):
    loader = loader or batches()
    calm = make()
    calm.fit(loader, steps=12, progress=False)
    for steps in (0, 1, 5, 12):
        engine = make()
        with no_warnings():
            engine.fit(loader, steps=steps, out=out, progress=False)
    assert_same(weights(engine), weights(calm))


@pytest.mark.parametrize(("wrap", "precision"), [(None, "32"), (None, "bf16"), (None, "fp16"), ("compile", "32")])
def test_a_run_continued_equals_one_run(tmp_path, wrap, precision):
    calm = gan(wrap, precision=precision)
    fit(calm, tmp_path / "calm")
    expected = everything(calm)
    for start, steps in enumerate((4, 7, 10, 14, 14)):
        engine = gan(wrap, precision=precision, start=start)
        last = fit(engine, tmp_path / "parts", steps)
    assert_same(everything(engine), expected)
    assert last == rows(tmp_path / "calm")[-1]
    # Each part ends with a row, and a validation, of its own.
    parts = {row["step"]: row for row in rows(tmp_path / "parts")}
    assert all(row.items() <= parts[row["step"]].items() for row in rows(tmp_path / "calm"))


class Lookahead(optim.Optimizer):
    def __init__(self, parameters, lr):
        self.inner = optim.Adam(parameters, lr)
        self.param_groups, self.state, self.defaults = self.inner.param_groups, self.inner.state, {}
        self.slow, self.count = [p.detach().clone() for p in self.param_groups[0]["params"]], 0

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.count += 1
        for slow, fast in zip(self.slow, self.param_groups[0]["params"], strict=True):
            if self.count % 3 == 0:
                fast.copy_(slow.lerp_(fast, 0.5))

    def state_dict(self):
        return {"inner": self.inner.state_dict(), "slow": self.slow, "count": self.count}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])
        self.param_groups, self.state = self.inner.param_groups, self.inner.state
        self.slow, self.count = state["slow"], state["count"]


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(optim.SGD, momentum=0.9),
        partial(optim.Adam, fused=True),
        partial(optim.LBFGS, max_iter=2, line_search_fn="strong_wolfe"),
        optim.Adafactor,
        optim.NAdam,
        Lookahead,
    ],
)
def test_optimizers(tmp_path, optimizer):
    assert_resumes(lambda: line(optimizer), tmp_path)


class Warmup(schedules.LRScheduler):
    """As people write them: its state holds a function and another scheduler."""

    def __init__(self, optimizer):
        self.shape, self.after = lambda n: (n + 1) / 3, schedules.ExponentialLR(optimizer, 0.7)
        super().__init__(optimizer)

    def get_lr(self):
        self.after.last_epoch += 1
        return [0.05 * min(1, self.shape(self.last_epoch)) * 0.9**self.after.last_epoch]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda opt: schedules.LambdaLR(opt, lambda n: np.cos(n / 9)),
        lambda opt: schedules.MultiStepLR(opt, [3, 8, 8]),
        lambda opt: schedules.OneCycleLR(opt, 0.1, total_steps=13),
        lambda opt: schedules.CyclicLR(opt, 0.01, 0.1, 2, mode="triangular2"),
        lambda opt: schedules.SequentialLR(opt, [schedules.LinearLR(opt), schedules.CosineAnnealingLR(opt, 9)], [6]),
        Warmup,
    ],
)
def test_schedulers(tmp_path, schedule):
    assert_resumes(lambda: line(schedule=schedule), tmp_path)


def engine_of(make_net, optimizer, **updating):
    torch.manual_seed(0)
    net = make_net()
    updater = gt.Updater(optimizer(net.parameters(), lr=0.05), **updating)
    phase = gt.Phase("p", updater, lambda batch, *_: net(batch).abs().square().mean())
    return gt.Engine([phase], modules={"net": net})


def tied():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return nn.Sequential(nn.utils.spectral_norm(nn.Linear(3, 3)), first, second)


def channels_last():
    return nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("net", "optimizer", "loader"),
    [
        (tied, optim.Adam, batches()),
        (lambda: nn.Embedding(9, 2, sparse=True), optim.SparseAdam, list(torch.arange(24).view(4, 6) % 5)),
        (channels_last, partial(optim.Adam, fused=True), [torch.arange(54.0).sin().view(2, 3, 3, 3)]),
        (lambda: nn.Linear(3, 2, dtype=torch.cfloat), optim.Adam, [batch * 1j for batch in batches()]),
        (
            lambda: nn.Linear(3, 2, dtype=torch.bfloat16),
            optim.NAdam,
            [batch.bfloat16() for batch in batches()],
        ),
    ],
    ids=["tied", "sparse", "channels last", "complex", "32-bit state for 16-bit weights"],
)
def test_networks_with_an_open_window(tmp_path, net, optimizer, loader):
    assert_resumes(lambda: engine_of(net, optimizer, accumulate=3), tmp_path, loader)


class Pool:
    def __init__(self):
        self.items = []

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items.clear()
        self.items.extend(state["items"])


Transition = namedtuple("Transition", "state reward")


def fresh_state():
    return {
        "pool": Pool(),
        "replay": deque(maxlen=3),
        "counts": Counter(),
        "seen": set(),
        "mean": torch.zeros(2),
        "slots": [torch.zeros(())] * 2,
        "array": np.zeros(2, np.float16),
        "target": nn.Linear(2, 2),
        "nested": {
            "generators": [
                torch.Generator(),
                np.random.default_rng(),
                np.random.RandomState(),
                random.Random(),
            ]
        },
        "best": float("inf"),
    }


def test_state_is_restored_in_place(tmp_path):
    old, new = fresh_state(), fresh_state()
    old["pool"].items.append(torch.ones(2))
    old["replay"].extend(Transition(torch.tensor(n), n) for n in range(5))
    old["counts"][1, "a"] += 2
    old["seen"].add(3)
    old["mean"] += 4
    old["slots"][1] = torch.tensor(5.0)
    old["array"] += 6
    old["nested"]["generators"][0].seed()
    old |= {"best": 0.25, "added": [b"\xff", 1j, np.float32(2), torch.half, tmp_path, {"$": None}, 2**70]}
    held = dict(new)
    torch_rng, numpy_rng, legacy_rng, python_rng = new["nested"]["generators"]
    for state in (old, new):
        line(state=state).fit(batches(), steps=1, out=tmp_path)

    assert all(new[name] is value for name, value in held.items() if name != "best")
    assert all(new[name] == old[name] for name in ("best", "added", "counts", "seen"))
    assert [type(item) for item in new["added"]] == [type(item) for item in old["added"]]
    assert [item.reward for item in new["replay"]] == [2, 3, 4]
    for read in (
        lambda s: [s["pool"].items, s["mean"], s["slots"], s["array"]],
        lambda s: s["target"].state_dict(),
    ):
        assert_same(read(new), read(old))
    first, *others = old["nested"]["generators"]
    assert torch.rand((), generator=torch_rng) == torch.rand((), generator=first)
    assert [rng.random() for rng in (numpy_rng, legacy_rng, python_rng)] == [rng.random() for rng in others]


def test_a_callback_with_state_is_saved(tmp_path):
    class Keeper(Pool, gt.Callback):
        def epoch_end(self, engine, epoch):
            self.items.append(epoch)

    for steps in (5, 12):
        keepers = [Keeper(), Keeper()]
        line(callbacks=keepers).fit(batches(), steps=steps, out=tmp_path)
    assert [keeper.items for keeper in keepers] == [[0, 1, 2]] * 2


def test_fit_start_may_draw_random_numbers(tmp_path):
    def start(engine):
        torch.rand(3)

    calm = gan(callbacks=[hook("fit_start", start)])
    fit(calm, None)
    expected = everything(calm)
    for steps in (6, 14):
        engine = gan(callbacks=[hook("fit_start", start)])
        fit(engine, tmp_path, steps)
    assert_same(everything(engine), expected)


@pytest.mark.parametrize("thing", [object(), [np.array([None])], {torch.ones(1): 1}, torch.eye(2).to_sparse_csr])
def test_what_cannot_be_saved_is_refused_before_the_first_step(tmp_path, thing):
    engine = line(state={"thing": thing() if callable(thing) else thing})
    with pytest.raises(gt.GradtightError, match="Cannot checkpoint state/thing"):
        engine.fit(batches(), steps=1, out=tmp_path / "run")
    assert engine.step_count == 0 and not (tmp_path / "run").exists()
