"""Averaging gradients over DDP's replicas once, when an Updater is about to step.

Left alone, DDP reduces in whichever backward follows a forward, and leaves out a bucket that has an unreached
parameter. So its reducer is disarmed for each of our backwards. It has no public switch for that.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gradtight.training.autograd.backward import Gradients


def disarm(wrapper: DistributedDataParallel) -> None:
    wrapper.reducer._reset_state()


def average(grads: Gradients, wrapper: DistributedDataParallel) -> None:
    """Average in place, through the wrapper's communication hook if it has one. All ranks have the same keys."""
    left = dict(grads)
    if wrapper._comm_hooks and not any(grad.is_sparse for grad in grads.values()):
        for bucket in wrapper.reducer._get_zeros_like_grad_buckets():
            _average_bucket(bucket, left, wrapper)
    all_reduce_mean(list(left.values()), wrapper.process_group)


def all_reduce_mean(grads: list[Tensor], group: Any) -> None:
    """One all-reduce for each dtype, in an order that does not depend on the run's history."""
    alike: dict[object, list[Tensor]] = {}
    for grad in grads:
        if grad.is_sparse:
            dist.all_reduce(grad.div_(group.size()), group=group)
        else:
            alike.setdefault((grad.device, grad.dtype), []).append(grad)
    for tensors in alike.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).div_(group.size())
        dist.all_reduce(flat, group=group)
        pieces = flat.split([tensor.numel() for tensor in tensors])
        torch._foreach_copy_(tensors, [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)])


def _average_bucket(bucket: Any, left: Gradients, wrapper: DistributedDataParallel) -> None:
    """Run the hook on one of DDP's buckets, and take the gradients that it has dealt with out of `left`."""
    views = zip(bucket.parameters(), bucket.gradients(), strict=True)
    pairs = [(left.pop(parameter), view) for parameter, view in views if parameter in left]
    if not pairs:
        return
    for grad, view in pairs:
        view.copy_(grad)
    result = wrapper.reducer._run_comm_hook(bucket).wait()
    bucket.buffer().copy_(result[0] if isinstance(result, list) else result)
    for grad, view in pairs:
        grad.copy_(view)
