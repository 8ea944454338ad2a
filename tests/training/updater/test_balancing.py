"""A limit for each network, and gradients that are handed over."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, get_total_norm

import gradtight as gt
from gradtight.training.distributed.world import rank, world_size
from gradtight.training.updater import clipping
from tests.ranks import on_ranks
from tests.training.runs import assert_same, whole, wrapped

LIMITS = 0.05, 0.3
WAYS = [{}, {"accumulate": 2}, {"microbatches": 3}, {"scaled": True}, {"accumulate": 2, "microbatches": 2}]


def networks():
    torch.manual_seed(0)
    return [nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3)).double() for _ in range(4)]


def data():
    return torch.randn(4, 10, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def plain(accumulate=1, **_):
    *nets, judge = networks()
    parameters = [each for net in nets for each in net.parameters()]
    optimizer, log = torch.optim.SGD(parameters, 0.5), []
    for step, batch in enumerate(data(), 1):
        code = nets[0](batch)
        output = nets[2](nets[1](code))
        (gradient,) = torch.autograd.grad(judge(output).square().mean(), output)
        loss = code.square().mean()
        torch.autograd.backward([loss / accumulate, output], [None, 7 * gradient / accumulate])
        if step % accumulate == 0:
            log.append((loss.detach(), get_total_norm([each.grad for each in parameters])))
            for net, limit in zip(nets, LIMITS, strict=False):
                clip_grad_norm_(net.parameters(), limit)
            optimizer.step()
            optimizer.zero_grad()
    return [each.detach() for each in parameters], log


def ours(wrap=None, accumulate=1, microbatches=1, scaled=False, bare=False):
    *nets, judge = [wrapped(each, wrap) for each in networks()]
    parameters = [each for net in nets for each in net.parameters()]
    updater = gt.Updater(
        torch.optim.SGD(parameters, 0.5),
        accumulate=accumulate,
        clip_norm=dict(zip(nets, LIMITS, strict=False)),
        scaler=torch.amp.GradScaler("cpu") if scaled else None,
    )

    def loss(batch):
        code = nets[0](batch)
        output = nets[2](nets[1](code))
        gradients = updater.grad(7 * judge(output).square().mean(), [output])
        return gt.Loss({"code": code.square().mean()}, gradients=zip([output], gradients, strict=True))

    engine, log = gt.Engine([gt.Phase("p", updater, loss)], microbatches=microbatches), []
    for batch in data():
        mine = batch.split([4, 6])[rank()] if world_size() > 1 else batch
        update = updater.minimize(loss(mine)) if bare else engine.step(mine)["p"]
        assert list(update.terms) == ["code"]
        if update.stepped:
            log.append((update.loss, update.grad_norm))
    return list(map(whole, parameters)), log


@pytest.mark.parametrize("way", WAYS, ids=str)
def test_both_equal_the_plain_loop(way):
    torch.testing.assert_close(ours(**way), plain(**way), rtol=1e-12, atol=1e-12)


def _all_ways():
    return [(way, ours(wrap, **way)[0]) for wrap in ("ddp", "fsdp") for way in [*WAYS, {"bare": True}]]


def test_ranks_with_unequal_batches_equal_one_process():
    for results in on_ranks(2, _all_ways):
        for way, weights in results:
            torch.testing.assert_close(weights, plain(**way)[0], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.complex64])
def test_gradients_alone_are_a_loss_and_keep_their_bits(dtype):
    weight = nn.Parameter(torch.ones(4, dtype=torch.promote_types(dtype, torch.float32)))
    gradient, twin = (torch.randn_like(weight) / 100).to(dtype), copy.deepcopy(weight)
    scaler = torch.amp.GradScaler("cpu") if dtype == torch.float16 else None
    updater = gt.Updater(torch.optim.SGD([weight], 1), scaler=scaler)
    update = updater.minimize(gt.Loss({}, gradients=[((2 * weight).to(dtype), gradient)]))
    (2 * twin).to(dtype).backward(gradient)
    assert_same(weight, twin - twin.grad)
    assert update.loss == 0 and update.terms == {}


def test_limits_hold_under_a_frameworks_loss_scale():
    net, twin = networks()[0], networks()[0]
    (1024 * net(data()[0]).sum()).backward()
    twin(data()[0]).sum().backward()
    clipping.clip(list(net.parameters()), {net[0]: 0.1}, None, torch.ones(()), torch.tensor(1024.0))
    clip_grad_norm_(twin[0].parameters(), 0.1)
    assert_same([each.grad / 1024 for each in net.parameters()], [each.grad for each in twin.parameters()])


def test_wrong_pairs_and_limits_are_refused():
    net, other, *_ = networks()
    optimizer, output = torch.optim.SGD(net.parameters()), net(data()[0])
    ones = torch.ones_like(output)
    for pairs, why in [((output, ones), "pairs"), ([(output, ones[0])], "shape"), ([(ones, output)], "no graph")]:
        with pytest.raises(gt.GradtightError, match=why):
            gt.Updater(optimizer).minimize(gt.Loss({}, gradients=pairs))
    for limits, why in [
        ({"net": 1}, "from modules"),
        ({net: 0}, "positive"),
        ({other: 1}, "does not train"),
        ({net: 1, net[0]: 2}, "twice"),
    ]:
        with pytest.raises(gt.GradtightError, match=why):
            gt.Updater(optimizer, clip_norm=limits)


def test_a_small_gradient_at_an_fp16_output_survives_being_handed_back():
    layer = nn.Linear(3, 2)
    nn.init.zeros_(layer.bias)
    updater = gt.Updater(torch.optim.SGD(layer.parameters(), 1), scaler=torch.amp.GradScaler("cpu"))
    with torch.autocast("cpu", torch.float16):
        output = layer(torch.randn(4, 3))
    (slope,) = updater.grad(1e-8 * output.float().sum(), [output])
    updater.minimize(gt.Loss({}, gradients=[(output, slope)]))
    assert layer.bias.tolist() == pytest.approx([-4e-8] * 2, rel=0.01, abs=0)
