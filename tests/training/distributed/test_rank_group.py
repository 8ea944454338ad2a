"""The program's own process groups and time limit hold, and no Updater waits for a rank that never calls it."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from gradtight.training.distributed import roll_call
from gradtight.training.distributed.rank_group import RankGroup
from tests.ranks import on_ranks


def step(network, name=None):
    """The gradient is the rank's number. Gives the mean of those that were averaged."""
    (weight,) = network.parameters()
    nn.init.zeros_(weight)
    updater = gt.Updater(torch.optim.SGD([weight], 1), name=name)
    updater.minimize(network(torch.full((1,), float(dist.get_rank()))).squeeze())
    return -weight.item()


def layer():
    return nn.Linear(1, 1, bias=False)


def with_own_groups():
    dist.new_group([0])
    pair, short = dist.new_group([0, 1]), dist.new_group(timeout=timedelta(seconds=123))
    assert RankGroup(RankGroup(short).groups_for(torch.device("cpu"))[0]).time_limit() == timedelta(seconds=123)
    means = [step(DistributedDataParallel(layer()))]
    if dist.get_rank() < 2:
        means.append(step(DistributedDataParallel(layer(), process_group=pair)))
    return means


def test_groups_that_leave_out_a_rank():
    assert on_ranks(3, with_own_groups) == [[1, 0.5], [1, 0.5], [1]]


def with_a_probe():
    wrapped = DistributedDataParallel(layer())
    means = [step(layer()), step(layer())]
    roll_call.WAIT_SECONDS = 0.2
    if dist.get_rank() == 1:
        means.append(step(layer(), "probe"))
    means.append(step(wrapped))
    if dist.get_rank() == 0:
        with pytest.raises(gt.GradtightError, match="rank 1 has begun to train it alone"):
            step(layer(), "probe")
    return means


def test_an_unwrapped_updater_is_all_ranks_or_one_ranks():
    assert on_ranks(2, with_a_probe) == [[0.5, 0.5, 0.5], [0.5, 0.5, 1, 0.5]]
