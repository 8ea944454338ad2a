"""Small agreements between ranks. In one process each is a plain call."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist

from gradtight.errors import GradtightError

T = TypeVar("T")

# Weak, so that destroy_process_group ends the group's threads before the interpreter shuts down.
_host_groups: WeakValueDictionary[int, Any] = WeakValueDictionary()


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def from_all(value: T) -> list[T]:
    """Every rank's value, in the order of ranks."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value, group=_host_group())
    return values


def together(work: Callable[[], T]) -> list[T]:
    """Every rank's `work()`. A refusal or a failing disk on one rank raises on all, so that none waits."""
    outcome: T | Exception
    try:
        outcome = work()
    except (GradtightError, OSError) as error:
        outcome = error
    results = []
    for index, result in enumerate(from_all(outcome)):
        if isinstance(result, Exception):
            raise outcome if index == rank() and isinstance(outcome, Exception) else result
        results.append(result)
    return results


def on_first(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give all ranks its result or its failure."""
    results: list[Any] = together(work if rank() == 0 else lambda: None)
    first: T = results[0]
    return first


def copy_from_first(tensor: torch.Tensor) -> None:
    """Give every rank rank 0's values, in place."""
    if world_size() > 1:
        values = tensor.contiguous()
        dist.broadcast(values, src=0, group=_host_group() if tensor.device.type == "cpu" else None)
        tensor.copy_(values)


class Poll:
    """The largest of the ranks' numbers, a call late: no rank waits for an answer within a step."""

    def __init__(self) -> None:
        self._open: tuple[Any, torch.Tensor] | None = None

    def exchange(self, number: int) -> int:
        """Hand in this rank's number and get the last call's result; in one process, the number itself."""
        if world_size() == 1:
            return number
        result = self.close()
        numbers = torch.tensor(number, device="cpu")
        self._open = dist.all_reduce(numbers, dist.ReduceOp.MAX, _host_group(), async_op=True), numbers
        return result

    def close(self) -> int:
        """The result that is still outstanding, or 0."""
        if self._open is None:
            return 0
        (work, numbers), self._open = self._open, None
        work.wait()
        return int(numbers)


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


def _host_group() -> Any:
    """A group of our own on the CPU, which neither waits for a device nor queues behind gradients."""
    world = id(dist.group.WORLD)
    if world not in _host_groups:
        _host_groups[world] = dist.new_group(backend="gloo")
    return _host_groups[world]
