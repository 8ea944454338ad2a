"""All ranks of the job, as `fit` and `gt.gather` need them. In one process each function is a plain call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.distributed.rank_group import RankGroup

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def world() -> RankGroup:
    return RankGroup(dist.group.WORLD) if world_size() > 1 else RankGroup()


def on_all_ranks(work: Callable[[], T]) -> list[T]:
    """Every rank's `work()`. A refusal or a failing disk on one rank raises on all, so that none waits."""
    outcome: T | Exception
    try:
        outcome = work()
    except (GradtightError, OSError) as error:
        outcome = error
    results = []
    for index, result in enumerate(world().all_gather(outcome)):
        if isinstance(result, Exception):
            raise outcome if index == rank() and isinstance(outcome, Exception) else result
        results.append(result)
    return results


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give all ranks its result or its failure."""
    results: list[Any] = on_all_ranks(work if rank() == 0 else lambda: None)
    first: T = results[0]
    return first


def broadcast(tensor: Tensor) -> None:
    """Give every rank rank 0's values, in place."""
    for group in world().groups_for(tensor.device):
        values = tensor.contiguous()
        dist.broadcast(values, src=0, group=group)
        tensor.copy_(values)


@contextmanager
def explaining_lost_ranks() -> Iterator[None]:
    """Turn a back end's report of a broken connection into a sentence."""
    try:
        yield
    except RuntimeError as error:
        # gloo raises a bare RuntimeError that names its own source file.
        if not isinstance(error, dist.DistError) and "gloo/transport" not in str(error):
            raise
        raise GradtightError(
            f"Rank {rank()} lost contact with another rank, which has died or hangs; that rank's output has "
            "the cause. Start the job again to resume from its newest checkpoint."
        ) from error
