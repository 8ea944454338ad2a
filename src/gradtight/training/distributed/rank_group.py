"""The ranks that do something together, and the one way in which they tell each other what to do next."""

from collections.abc import Sequence
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from gradtight._torch.distributed import timeout_of
from gradtight._torch.tensors import foreach_copy_

Message = TypeVar("Message")

# By their time limit. Weak, so that destroy_process_group ends the threads before Python shuts down.
_host_groups: WeakValueDictionary[object, Any] = WeakValueDictionary()


class RankGroup:
    """The ranks of a process group that the program has made. With none, this process on its own.

    A device mesh has a process group for each dimension: pass those, and its `ranks`. All ranks call each method.
    """

    def __init__(self, *process_groups: Any, ranks: Sequence[int] = ()) -> None:
        if process_groups and not ranks:
            ranks = dist.get_process_group_ranks(process_groups[0])
        self.ranks = tuple(sorted(ranks))
        self.size = len(ranks) or 1
        if len(process_groups) > 1 and self.size == dist.get_world_size():
            process_groups = (dist.group.WORLD,)
        self.process_groups = process_groups if self.size > 1 else ()

    def all_gather(self, message: Message) -> list[Message]:
        """Every rank's message, in the order of the ranks."""
        messages = [message]
        if self.size == 1:
            return messages
        for group in reversed(self.groups_for(torch.device("cpu"))):
            gathered = [messages] * group.size()
            dist.all_gather_object(gathered, messages, group=group)
            messages = list(chain.from_iterable(gathered))
        return messages

    def average(self, grads: Sequence[Tensor]) -> None:
        """In place, with one all-reduce for each dtype, in an order that does not depend on the run's history."""
        alike: dict[object, list[Tensor]] = {}
        for grad in grads:
            if grad.is_sparse:
                self._all_reduce_mean(grad)
            else:
                alike.setdefault((grad.device, grad.dtype), []).append(grad)
        for tensors in alike.values():
            flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
            self._all_reduce_mean(flat)
            pieces = zip(flat.split([tensor.numel() for tensor in tensors]), tensors, strict=True)
            foreach_copy_(tensors, [piece.view(tensor.shape) for piece, tensor in pieces])

    def groups_for(self, device: torch.device) -> Sequence[Any]:
        """For the CPU a gloo group of our own, which neither waits for an accelerator nor queues behind gradients.

        Every rank of the job must take part in making a group, so a subset of them uses the program's. torch's
        `use_local_synchronization` is no way out: it hangs once the ranks belong to different numbers of groups.
        """
        if device.type != "cpu" or self.size == 1 or self.size < dist.get_world_size():
            return self.process_groups
        timeout = self.time_limit()
        if timeout not in _host_groups:
            _host_groups[timeout] = dist.new_group(backend="gloo", timeout=timeout)
        return [_host_groups[timeout]]

    def time_limit(self) -> timedelta:
        return timeout_of(self.process_groups[0]) or dist.default_pg_timeout

    def _all_reduce_mean(self, tensor: Tensor) -> None:
        tensor.div_(self.size)
        for group in self.process_groups:
            dist.all_reduce(tensor, group=group)
