"""Masked means, sums and unwrapped parameters over real ranks, against one process on the joined batch."""

import gc

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.distributed.gans import WRAPS
from tests.training.updater.test_weighting import MEANS, OTHERS, engine_of, sgd, start, whole_batch

LOSSES = MEANS | OTHERS
NAMES = ["ignored", "smoothed", "beside a mean", "two", "by hand", "VAE", "a weight over the length", "ordinary"]
CASES = [(name, way, "ddp") for name in NAMES for way in ("updater", "engine")] + [
    ("beside a mean", "window", "ddp"),
    ("beside a mean", "window", "fsdp"),
    ("ignored", "engine", "fsdp"),
    ("sum", "engine", "ddp"),
    ("sum", "engine", "fsdp"),
    ("sum", "whole batches", "ddp"),
    ("sum", "whole batches", "fsdp"),
]


def train(name, way, wrap):
    net, x, y = start("one part empty")
    net, loss = WRAPS[wrap](net), LOSSES[name]
    x, y = (each.split([4, 8])[dist.get_rank()] for each in (x, y))
    if way in ("engine", "whole batches"):
        engine_of(net, loss, 2 if way == "engine" else 1).step((x, y))
    else:
        updater = sgd(net, accumulate=2 if way == "window" else 1)
        for inputs, targets in zip(x.chunk(updater.accumulate), y.chunk(updater.accumulate), strict=True):
            updater.minimize(loss(net(inputs), targets, net))
    return [each.full_tensor() if wrap == "fsdp" else each for each in net.state_dict().values()]


def temperature():
    net, alpha = DistributedDataParallel(torch.nn.Linear(1, 1)), torch.zeros((), requires_grad=True)
    gc.freeze()
    try:
        gt.Updater(torch.optim.SGD([alpha], 1)).minimize(alpha * dist.get_rank())
    finally:
        gc.unfreeze()
    del net
    return alpha.item()


def train_all():
    return [train(*case) for case in CASES], temperature()


def test_ranks_take_the_joined_batchs_update():
    for states, alpha in on_ranks(2, train_all):
        assert alpha == -0.5
        for case, state in zip(CASES, states, strict=True):
            expected = list(whole_batch(LOSSES[case[0]], "one part empty")[0].values())
            torch.testing.assert_close(state, expected, msg=str(case))
