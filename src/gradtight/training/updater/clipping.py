"""Measuring and clipping gradients, be they dense, sparse, sharded, or still under a loss scale."""

import math
from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from gradtight.training.dtensors import local, mesh_of, whole

_FEW_ELEMENTS = 100_000  # up to about here, copying them into one tensor is quicker than a call for each
_is_sparse = attrgetter("is_sparse")


def total_norm(grads: Sequence[Tensor]) -> Tensor:
    """The norm that `clip_grad_norm_` finds, to the bit; over all ranks, for sharded gradients."""
    kinds = {(type(grad), grad.layout, grad.dtype, grad.device) for grad in grads}
    if any(kind is not Tensor or layout is not torch.strided for kind, layout, _, _ in kinds):
        parts = [torch.nn.utils.get_total_norm(group) for group in _alike([_values(grad) for grad in grads])]
        norms = torch.stack([whole(norm).to(grads[0].device) for norm in parts])
    elif len(kinds) > 1:
        return torch.nn.utils.get_total_norm(grads)
    else:  # the same sums as get_total_norm, whose sorting by device takes longer than a small network's norm
        norms = torch.stack(torch._foreach_norm(list(grads)))
    return torch.linalg.vector_norm(norms)  # type: ignore[no-any-return]


def quick_norm(grads: Sequence[Tensor]) -> Tensor:
    """The norm of a few small, plain gradients in two operations. Its last bits are not those of `total_norm`."""
    if any(map(_is_sparse, grads)):
        return total_norm(grads)
    return torch.linalg.vector_norm(torch._C._nn.flatten_dense_tensors(list(grads)))  # type: ignore[no-any-return]


def suits_quick_norm(parameters: Sequence[Tensor]) -> bool:
    if any(map(torch.nn.parameter.is_lazy, parameters)):
        return False
    kinds = {(type(each.data), each.dtype, each.device) for each in parameters}
    return len(kinds) == 1 and kinds.pop()[0] is Tensor and sum(each.numel() for each in parameters) <= _FEW_ELEMENTS


def checked_norm(grads: Sequence[Tensor], norm: Tensor) -> tuple[Tensor, bool]:
    """The norm, and whether every element is finite. This is an update's one wait for the device."""
    if math.isfinite(norm.item()):
        return norm, True
    # The squares of finite elements can overflow too. These are sums, as a maximum over ranks may drop a NaN.
    if any(whole((~_values(grad).isfinite()).sum()).item() for grad in grads):
        return norm, False
    return total_norm([grad.to(torch.promote_types(grad.dtype, torch.float64)) for grad in grads]).float(), True


def clip_by_norm(grads: Sequence[Tensor], limit: float, norm: Tensor) -> None:
    factor = torch.clamp(limit / (norm + 1e-6), max=1.0)  # as clip_grad_norm_ has it
    for group in _alike(grads):
        torch._foreach_mul_([_local(grad) for grad in group], factor.to(group[0].device))


def clip_by_value(grads: Sequence[Tensor], limit: float | Tensor) -> None:
    for grad in grads:
        if grad.is_sparse:
            grad.copy_(grad.coalesce())  # the limit is on the sum of an element's entries
        _local(grad).clamp_(-limit, limit)  # type: ignore[arg-type]


def _alike(tensors: Sequence[Tensor]) -> list[list[Tensor]]:
    groups: dict[object, list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((mesh_of(tensor), tensor.device), []).append(tensor)
    return list(groups.values())


def _values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad


def _local(grad: Tensor) -> Tensor:
    """The dense tensor that holds this rank's elements, to be changed in place."""
    return grad._values() if grad.is_sparse else local(grad)  # values() refuses a tensor that is not coalesced
