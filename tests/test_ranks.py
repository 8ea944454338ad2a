import torch
import torch.distributed as dist

from tests.ranks import on_ranks, outcomes_on_ranks


def total(scale):
    value = torch.tensor(dist.get_rank() * scale)
    dist.all_reduce(value)
    return dist.get_rank(), value.item()


def second_rank_raises():
    if dist.get_rank() == 1:
        raise ValueError("on purpose")
    dist.barrier()


def test_ranks_talk_and_return_in_order():
    assert on_ranks(3, total, 10) == [(0, 30), (1, 30), (2, 30)]


def test_a_failure_ends_all_ranks():
    first, second = outcomes_on_ranks(2, second_rank_raises)
    assert first.exit_code == 1
    assert "on purpose" in second.error
