"""The module, the term and the random state at which two runs part."""

import random
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler

import gradtight as gt
from gradtight.diff.compare.compare import compare
from gradtight.diff.compare.rerun import look_again
from gradtight.diff.record.recorder import record
from gradtight.testing import compare_training
from tests.diff.runs import batches, regression


@pytest.fixture
def placed(tmp_path):
    """What the command does, without the search of this process for modules that `compare_training` makes."""

    def placed(run_a, run_b, rtol=0):
        runs = {"a": run_a, "b": run_b}

        def recorded(run, step=None, _=None):
            record(runs[run], path := tmp_path / f"{run}{step}", zoom=[] if step is None else [step])
            return path

        traces = {run: recorded(run) for run in runs}
        return look_again(traces, compare(*traces.values(), rtol=rtol), recorded, None, ()).first

    return placed


def source_of(term):
    return Path(term.file).read_text().splitlines()[term.line - 1].strip()


class Steepen(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def random_training(seed, is_port, change=None, place=None, at=None):
    """A stack of random layers. The port nests them in other blocks, under other names."""

    def run():
        plan = random.Random(seed)
        torch.manual_seed(seed), random.seed(seed), np.random.seed(seed)
        layers = [nn.Linear(8, 8)]
        for _ in range(plan.randint(1, 3)):
            between = [nn.LeakyReLU(0.2), nn.Tanh(), nn.LayerNorm(8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.GELU()]
            layers += [*plan.sample(between, plan.randint(1, 2)), nn.Linear(8, 8)]
        if is_port:
            cut = plan.randrange(1, len(layers))
            port = nn.Sequential(nn.Sequential(*layers[:cut]), nn.Sequential(nn.Sequential(*layers[cut:])))
        else:
            net = nn.Sequential(*layers)
        opt = torch.optim.Adam((port if is_port else net).parameters(), 0.01)
        for step in range(5):
            now = change if step == at else None
            plant(now, layers[place % len(layers)] if now else None, place)
            x = torch.randn(16, 8) + random.random() + np.random.rand()
            out = port(x) if is_port else net(x)
            terms = {"fit": F.mse_loss(out, x), "sparse": out.abs().mean(), "flat": out.var()}
            weights = {"fit": 1.0, "sparse": 0.3, "flat": 2.0}
            if now == "weight":
                weights[list(terms)[place % 3]] *= 1.5
            if now == "missing":
                del weights[list(terms)[place % 3]]
            opt.zero_grad()
            sum(weights[name] * terms[name] for name in weights).backward()
            opt.step()
        return len(layers)

    return run


def plant(change, layer, place):
    if change == "output":
        layer.register_forward_hook(lambda _, __, out: out + 0.1 * out.sin())
    if change == "gradient":
        layer.register_forward_hook(lambda _, __, out: Steepen.apply(out))
    if change == "draw":
        [lambda: torch.rand(1), np.random.rand, random.random][place % 3]()


@pytest.mark.parametrize("seed", range(25))
def test_one_random_change_is_placed(placed, seed):
    chance = random.Random(-seed - 1)
    change = ["output", "weight", "missing", "draw", "gradient"][seed % 5]
    depth, at = random_training(seed, False)(), chance.randrange(5)
    place = chance.randrange(change == "gradient", depth)
    first = placed(random_training(seed, False), random_training(seed, True, change, place, at))
    assert (first.step, first.random) == (at, change == "draw")
    if change == "output":
        assert (first.module, first.side, first.term) == (f"net.{place}", "output", None)
    elif change == "gradient":  # within that layer, so it first arrives at the one before
        assert (first.module, first.side, first.term) == (f"net.{place - 1}", "gradient", None)
    elif change == "draw":
        assert (first.module, first.side) == ("net.0", "input")
        assert first.message.startswith(["torch's", "NumPy's", "Python's"][place % 3])
        assert (f"after step {at - 1}" if at else "from the start") in first.message
    else:
        assert (first.term.name, first.side) == (["fit", "sparse", "flat"][place % 3], "gradient")
        assert source_of(first.term).startswith("terms = ")
        assert first.factor == 1.5 if change == "weight" else "missing in b" in first.message


class Net(nn.Module):
    """One layer is called twice."""

    def __init__(self, slopes=(0.2, 0.2), norm=nn.utils.parametrizations.weight_norm, reentrant=None, skip=True):
        super().__init__()
        self.first, self.shared, self.last = norm(nn.Linear(8, 8)), norm(nn.Linear(8, 8)), nn.Linear(8, 3)
        self.slopes, self.reentrant, self.skip = slopes, reentrant, skip

    def middle(self, x):
        return self.shared(F.leaky_relu(self.shared(F.leaky_relu(x, self.slopes[0])), self.slopes[1]))

    def forward(self, x):
        x = self.first(x)
        x = self.middle(x) if self.reentrant is None else checkpoint(self.middle, x, use_reentrant=self.reentrant)
        return self.last(x).tanh() if self.skip else self.last(x).sigmoid()


def stack():
    net = Net()
    return nn.Sequential(net.first, nn.LeakyReLU(0.2), net.shared, nn.LeakyReLU(0.2), net.shared, net.last, nn.Tanh())


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("how", [{}, {"norm": nn.utils.weight_norm}, {"reentrant": True}, {"reentrant": False}])
def test_modules_pair_however_a_port_writes_them(placed, how):
    assert placed(regression(build=stack), regression(build=lambda: Net(**how))) is None
    first = placed(regression(build=stack), regression(build=lambda: Net((0.2, 0.1), **how)))
    assert (first.module, first.side) == ("model.2", "input")
    assert "(model.shared in b)" in first.message
    # The two are cut differently, and that is not what is wrong.
    first = placed(regression(build=stack), regression({"loss": lambda loss: loss * 2}, build=lambda: Net(**how)))
    assert (first.step, first.module, first.side, first.factor) == (3, "model.5", "gradient", 2)


def attending(attend):
    def run():
        torch.manual_seed(0)
        embedding, attention = nn.Embedding(5, 4, padding_idx=0), nn.MultiheadAttention(4, 2)
        opt = torch.optim.SGD([*embedding.parameters(), *attention.parameters()], 0.1)
        with torch.no_grad():  # as Transformers initialises, which leaves a view that has no `grad_fn` to ask for
            embedding.weight[0].zero_()
        attend(attention, embedding(torch.arange(5)), torch.randn(5, 4))[0].square().mean().backward()
        opt.step()

    return run


@pytest.mark.parametrize(
    ("attend", "side"),
    [
        (lambda attention, x, y: attention(x, y, y, attn_mask=torch.ones(5, 5).triu(1)), "input"),
        (lambda attention, x, y: attention(x, x, y), "input"),
        (lambda attention, x, y: attention(y, x, y), None),
    ],
)
def test_other_arguments_are_not_blamed_on_the_inside_of_a_module(placed, attend, side):
    first = placed(attending(lambda attention, x, y: attention(x, y, y)), attending(attend))
    assert (first.module, first.side) == ("attention", side)


def test_a_function_behind_the_last_layer_is_within_its_network(placed):
    first = placed(regression(build=Net), regression(build=lambda: Net(skip=False)))
    assert (first.module, first.side) == ("model", "output")


def test_what_happens_to_a_gradient_after_the_backward_blames_no_module(placed):
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)

    first = placed(regression(build=stack), regression({"gradient": clip}, build=Net))
    assert (first.stage, first.module, first.side, first.term, first.random) == ("gradient", None, None, None, False)


def test_the_rounding_of_another_loss_scale_blames_no_module(placed):
    def scaled(scale):
        def run():
            torch.manual_seed(0)
            model, scaler = stack(), torch.amp.GradScaler("cpu", init_scale=scale)
            optimizer = torch.optim.SGD(model.parameters())
            with torch.autocast("cpu", torch.float16):
                loss = model(batches()[0][0]).float().square().mean() / 4096  # so small that its gradients lose bits
            scaler.scale(loss).backward()
            optimizer.step()

        return run

    first = placed(scaled(1.0), scaled(1024.0))
    assert (first.stage, first.module, first.term) == ("gradient", None, None)


def gan(engine=False, slope=0.2, weight=10, head=0.1):
    def run():
        torch.manual_seed(0)
        G = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(slope), nn.Linear(8, 8))
        D = nn.Sequential(nn.Linear(4, 8), nn.LeakyReLU(head), nn.Linear(8, 1))
        opt_g, opt_d = (torch.optim.SGD(each.parameters(), 0.05) for each in (G, D))

        def d_loss(real, fake):
            return (D(real[:, :4]) - 1).square().mean() + D(fake[:, :4].detach()).square().mean()

        def g_terms(real, fake):
            matching = sum(F.l1_loss(fake[:, part], real[:, part]) for part in (slice(4), slice(4, 8)))
            return {"adversarial": (D(fake[:, :4]) - 1).square().mean(), "matching": weight * matching}

        if engine:
            phases = [gt.Phase("d", gt.Updater(opt_d), d_loss), gt.Phase("g", gt.Updater(opt_g), g_terms)]
            trainer = gt.Engine(phases, forward=G)
            for real, _ in batches(2):
                trainer.step(real)
            return
        for real, _ in batches(2):
            with torch.no_grad():
                fake = G(real)
            opt_d.zero_grad(), d_loss(real, fake).backward(), opt_d.step()
            terms = g_terms(real, G(real))
            opt_g.zero_grad(), sum(terms.values()).backward(), opt_g.step()

    return run


@pytest.mark.parametrize("engine", [False, True])
def test_an_engines_one_forward_pairs_with_a_loops_two(placed, engine):
    for change, module in (({"slope": 0.1}, "G.1"), ({"head": 0.3}, "D.1")):
        first = placed(gan(engine), gan(not engine, **change))
        assert (first.step, first.module, first.side) == (0, module, "output")
    first = placed(gan(engine), gan(not engine, weight=45))
    assert (first.step, first.term.name, first.factor) == (1, "matching", 4.5)
    assert (first.module, first.side) == ("G.2", "gradient")


def test_a_detached_branch_is_where_no_gradient_arrives(placed):
    def detach(model):
        model[2].register_forward_pre_hook(lambda _, args: args[0].detach())

    first = placed(regression(), regression({"weights": detach}))
    assert (first.step, first.module, first.side) == (3, "model.1", "gradient")


def test_generators_that_part_make_no_difference_by_themselves(placed):
    def draw(_):
        torch.rand(1), random.random()

    assert placed(regression(), regression({"weights": draw})) is None


def test_a_samplers_epoch_is_named(placed):
    def sampled(start):
        def reorder(batch):
            sampler = DistributedSampler(range(16), num_replicas=2, rank=0)
            sampler.set_epoch(start)
            return tuple(part[list(sampler)] for part in batch)

        return regression({"batch": reorder})

    first = placed(sampled(0), sampled(1))
    assert first.random
    assert "is 0 in a and 1 in b" in first.message.split("; ")[0]


def test_a_run_that_differs_from_itself_is_told_its_tolerance():
    chance = random.Random(0)

    def noisy():
        return regression({"loss": lambda loss: loss * (1 + chance.uniform(1e-6, 1e-5))}, None)

    comparison = compare_training(noisy(), noisy())
    assert comparison.unsteady
    assert f"a differs from itself when it is run again\n  it needs --rtol {comparison.needed_rtol:g}" in str(
        comparison
    )
    assert compare_training(noisy(), noisy(), comparison.needed_rtol).same


def test_a_step_that_was_not_zoomed_names_nothing_and_a_stage_can_be_skipped(diff):
    runs = regression(), regression({"loss": lambda loss: loss + 1})
    first = diff(*runs).first
    assert (first.stage, first.module, first.term, first.needs_zoom) == ("loss", None, None, True)
    skipped = diff(*runs, skip=["loss"])
    assert (skipped.same, skipped.unchecked) == (True, ["the stage loss, as --skip asks"])
