"""A bad batch leaves the buffers as a plain loop does that never sees it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.oracle import assert_same, plain_step
from tests.training.zoo import WIDTH, Codebook, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped a step")

LAYERS = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "instance norm": lambda: nn.Sequential(
        nn.Unflatten(1, (2, 3)), nn.InstanceNorm1d(2, track_running_stats=True), nn.Flatten()
    ),
    "codebook": Codebook,
}


def setting(layer="batch norm"):
    """A trained network, a judge that nobody names, and batches of which the third is bad."""
    torch.manual_seed(0)
    net = mlp(LAYERS[layer]())
    judge = mlp(LAYERS[layer](), wrap=nn.utils.spectral_norm).requires_grad_(False)
    batches = torch.randn(6, 8, WIDTH)
    batches[2, 0, 0] = torch.nan
    return net, judge, batches


def sgd(net, **options):
    return gt.Updater(torch.optim.SGD(net.parameters(), 0.1), **options)


def buffers_of(*networks):
    return [buffer for network in networks for buffer in network.buffers()]


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("way", ["updater", "engine"])
@pytest.mark.parametrize("declines", [False, True], ids=["skipped", "None"])
def test_a_nan_batch_is_as_if_left_out(layer, way, declines):
    def loss(x):
        value = judge(net(x)).square().mean()
        return None if declines and value.isnan() else value

    net, judge, batches = setting(layer)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for batch in batches[[0, 1, 3, 4, 5]]:
        plain_step(optimizer, loss(batch))
    expected = [net.state_dict(), judge.state_dict()]

    net, judge, batches = setting(layer)
    updater = sgd(net)
    engine = gt.Engine([gt.Phase("p", updater, loss)])
    for batch in batches:
        engine.step(batch) if way == "engine" else updater.minimize(loss(batch))
    assert_same([net.state_dict(), judge.state_dict()], expected)


def test_a_window_keeps_what_its_good_calls_did_to_the_buffers():
    plain, _, batches = setting()
    for batch in batches[[0, 1, 3]]:
        plain(batch)
    net, _, _ = setting()
    updater = sgd(net, accumulate=4)
    updates = [updater.minimize(net(batch).mean()) for batch in batches[:4]]
    assert updates[-1].skipped
    assert_same(buffers_of(net), buffers_of(plain))


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("row", [0, 7])
def test_a_nan_in_any_microbatch_poisons_neither_network(layer, row):
    G, D, batches = setting(layer)
    phases = [gt.Phase(name, sgd(net), lambda _, fake: D(fake).mean()) for name, net in (("d", D), ("g", G))]
    engine = gt.Engine(phases, forward=G, modules={"G": G, "D": D.requires_grad_()}, microbatches=2)
    batches[0, row] = torch.nan
    engine.step(batches[0])
    assert all(buffer.isfinite().all() for buffer in buffers_of(G, D))
    assert all(update.stepped for update in engine.step(batches[1]).values())


@pytest.mark.parametrize("way", ["late", "compiled module", "compiled function", "scripted", "method"])
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_network_is_guarded_however_it_comes_to_run(way):
    net, judge, batches = setting()
    run = {
        "compiled module": lambda: torch.compile(judge, backend="eager"),
        "compiled function": lambda: torch.compile(lambda x: judge(x), backend="eager", fullgraph=True),
        "scripted": lambda: torch.jit.script(judge[1]),
        "method": lambda: judge[1].forward,
    }.get(way, lambda: judge)()
    phase = gt.Phase("p", sgd(net), lambda x: run(net(x)).mean(), start=2 if way == "late" else 0)
    engine = gt.Engine([phase], modules={"judge": judge} if way == "method" else None)
    for batch in batches:
        engine.step(batch)
    assert judge[1].running_var.isfinite().all()
    assert judge[1].num_batches_tracked == (3 if way == "late" else 5)


def test_a_poisoned_buffer_that_was_never_seen_to_run_is_refused():
    net = nn.BatchNorm1d(2)
    with pytest.raises(gt.GradtightError, match=r"NaN in BatchNorm1d\.running_mean"):
        sgd(net).minimize(net.forward(torch.full((4, 2), torch.nan)).mean())


def test_statistics_that_overflow_beside_a_finite_gradient_are_put_back_but_not_for_ever():
    net = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    updater, huge = sgd(net), 1e25 * torch.randn(8, 2)
    assert updater.minimize(net(huge).square().mean()).stepped
    assert net[0].running_var.tolist() == [1, 1]
    assert [each.num_batches_tracked for each in net] == [0, 1]
    with pytest.raises(gt.GradtightError, match="running_var has become NaN or Inf in 50 steps"):
        for _ in range(50):
            updater.minimize(net(huge).square().mean())


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.zeros(WIDTH))
        self.observer = torch.ao.quantization.MinMaxObserver()
        self.unused = torch.ao.quantization.MinMaxObserver()

    def forward(self, x):
        self.mask[0] = -torch.inf
        return (self.observer(x) + self.mask).softmax(1)


def test_an_ordinary_overflow_equals_plain_amp_and_infinities_that_are_meant_stay():
    def run(is_plain):
        torch.manual_seed(0)
        net = mlp(nn.BatchNorm1d(WIDTH), Masked())
        optimizer, scaler = torch.optim.SGD(net.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**22)
        updater = None if is_plain else gt.Updater(optimizer, scaler=scaler)
        for batch in torch.randn(10, 8, WIDTH):
            with torch.autocast("cpu", torch.float16):
                loss = net(batch).float().square().mean()
            if updater:
                updater.minimize(loss)
                continue
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert 2**12 < scaler.get_scale() < 2**22
        return net.state_dict()

    assert_same(run(False), run(True))


def test_buffers_go_back_to_what_was_loaded_after_the_networks_last_call():
    net, _, batches = setting()
    updater = sgd(net)
    net(batches[0])
    net.load_state_dict(net.state_dict() | {"1.running_mean": torch.full((WIDTH,), 7.0)})
    updater.minimize(net(batches[2]).mean())
    assert net[1].running_mean.tolist() == [7] * WIDTH


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda y: y.mean() * torch.nan, {}, "skipped every step"),
        (lambda y: y.mean() * torch.nan, {"precision": "fp16"}, "skipped every step"),
        (lambda y: None, {}, "every loss returned None"),
    ],
)
def test_a_run_that_never_stepped_does_not_end_well(loss, options, message):
    net = mlp()
    engine = gt.Engine([gt.Phase("p", sgd(net), lambda x: loss(net(x)))], modules={"net": net}, **options)
    with pytest.raises(gt.GradtightError, match=message):
        engine.fit([torch.ones(2, WIDTH)], steps=3, progress=False)


def test_a_short_run_whose_scaler_is_still_coming_down_says_so_and_can_go_on():
    net = mlp()
    phase = gt.Phase("p", sgd(net), lambda x: 100 * net(x).float().mean())
    engine = gt.Engine([phase], modules={"net": net}, precision="fp16")
    with pytest.warns(gt.GradtightWarning, match="has not stepped yet"):
        engine.fit([torch.ones(2, WIDTH)], steps=1, progress=False)
    assert any(engine.step(torch.ones(2, WIDTH))["p"].stepped for _ in range(16))


def on_a_rank():
    results = []
    for bad_rank in range(2):
        net, _, batches = setting()
        wrapped = DistributedDataParallel(net)
        engine = gt.Engine([gt.Phase("p", sgd(net), lambda x, f=wrapped: f(x).mean() + f(-x).mean())])
        for batch in batches[:3] if dist.get_rank() == bad_rank else batches[3:]:
            update = engine.step(batch)["p"]
        results.append(update.skipped and all(buffer.isfinite().all() for buffer in net.buffers()))

    net, _, batches = setting("codebook")
    wrapped = DistributedDataParallel(net)
    engine = gt.Engine([gt.Phase("p", sgd(net), lambda x: wrapped(x).mean())], microbatches=2)
    for batch in batches if dist.get_rank() == 0 else batches.flip(0):
        engine.step(batch)
    return [*results, bool(net[1].codes.isfinite().all()), int(net[1].seen)]


def test_a_nan_on_one_rank_poisons_none():
    assert on_ranks(2, on_a_rank) == [[True, True, True, 40]] * 2
