"""Measuring and clipping gradients, be they dense, sparse, sharded, or still under a loss scale."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from gradtight import notices
from gradtight._torch.tensors import flatten_tensors, foreach_mul_, sparse_values
from gradtight._torch.unwrapping import reshard
from gradtight.errors import GradtightError
from gradtight.training import options
from gradtight.training.dtensors import local, whole
from gradtight.training.gradients import by_placement

_FEW_ELEMENTS = 100_000  # up to about here, copying them into one tensor is quicker than a call for each
_NORM_EPSILON = 1e-6  # `clip_grad_norm_` adds this to the norm before it divides
_is_sparse = attrgetter("is_sparse")

NormLimit = float | Mapping[nn.Module, float] | None


def check_norm_limit(owner: str, limit: NormLimit, parameters: Sequence[Tensor]) -> None:
    if not isinstance(limit, Mapping):
        options.check_limit(owner, "clip_norm", limit)
        return
    if not limit or not all(isinstance(module, nn.Module) and each is not None for module, each in limit.items()):
        raise GradtightError(f"{owner}: clip_norm takes a number, or a dict from modules to numbers: {{G: 10, E: 1}}.")
    reshard(limit)
    claimed: set[Tensor] = set()
    for module, each in limit.items():
        options.check_limit(owner, "a limit in clip_norm", each)
        own, kind = set(parameters).intersection(module.parameters()), type(module).__name__
        if not own:
            raise GradtightError(f"{owner}: clip_norm names a {kind} that its optimizer does not train. Leave it out.")
        if own & claimed:
            raise GradtightError(
                f"{owner}: the {kind} in clip_norm shares parameters with another module there, so they would be "
                "clipped twice. Name modules that do not overlap, or give one limit to an nn.ModuleList of both."
            )
        claimed |= own


def choose_norm(parameters: Sequence[Tensor], must_be_exact: bool) -> Callable[[Sequence[Tensor]], Tensor]:
    """A norm that clipping uses must be torch's own to the bit. One that is only checked and logged may be quicker."""
    if must_be_exact or any(map(torch.nn.parameter.is_lazy, parameters)):
        return total_norm
    kinds = {(type(each.data), each.dtype, each.device) for each in parameters}
    are_plain_and_alike = len(kinds) == 1 and kinds.pop()[0] is Tensor
    is_small = sum(each.numel() for each in parameters) <= _FEW_ELEMENTS
    return _joined_norm if are_plain_and_alike and is_small else total_norm


def total_norm(grads: Sequence[Tensor]) -> Tensor:
    """The norm that `clip_grad_norm_` finds, to the bit; over all ranks, for sharded gradients."""
    if all(type(grad) is Tensor and not grad.is_sparse for grad in grads):
        return get_total_norm(grads)
    norms = map(get_total_norm, by_placement([_values(grad) for grad in grads]))
    return torch.linalg.vector_norm(torch.stack([whole(norm).to(grads[0].device) for norm in norms]))  # type: ignore[no-any-return]


def _joined_norm(grads: Sequence[Tensor]) -> Tensor:
    if any(map(_is_sparse, grads)):
        return total_norm(grads)
    return torch.linalg.vector_norm(flatten_tensors(grads))  # type: ignore[no-any-return]


def checked_norm(grads: Sequence[Tensor], norm: Tensor) -> tuple[Tensor, bool]:
    """The norm, and whether every element is finite."""
    if math.isfinite(norm.item()):
        return norm, True
    # The squares of finite elements can overflow too. These are sums, as a maximum over ranks may drop a NaN.
    if any(whole((~_values(grad).isfinite()).sum()).item() for grad in grads):
        return norm, False
    grads = [grad.cpu() if grad.is_mps else grad for grad in grads]  # MPS has no float64
    wide = [grad.to(torch.promote_types(grad.dtype, torch.float64)) for grad in grads]
    return total_norm(wide).float().to(norm.device), True


def clip(
    parameters: Sequence[Tensor], max_norm: NormLimit, max_value: float | None, norm: Tensor, scale: Tensor | None
) -> None:
    """Clip the parameters' `.grad`, which is under a loss `scale`. The limits and its `norm` are without that."""
    if isinstance(max_norm, Mapping):
        reshard(max_norm)  # or FSDP2's modules may list their gathered copies
        trained = set(parameters)
        for module, each in max_norm.items():
            own = [parameter for parameter in module.parameters() if parameter in trained]
            if grads := _grads(own):
                _clip_norm(own, each, total_norm(grads) if scale is None else total_norm(grads) / scale)
    elif max_norm is not None:
        _clip_norm(parameters, max_norm, norm)
    if max_value is not None:
        notices.clipping(parameters, max_value)
        limit: Any = max_value if scale is None else max_value * scale
        for grad in _grads(parameters):
            if grad.is_sparse:
                grad.copy_(grad.coalesce())  # the limit is on the sum of an element's entries
            _local(grad).clamp_(-limit, limit)


def _clip_norm(parameters: Sequence[Tensor], limit: float, norm: Tensor) -> None:
    notices.clipping(parameters, limit)
    # This is `clip_grads_with_norm_`, which cannot take shards beside plain tensors, and which the audit would
    # report where it is called on gradients that are still scaled.
    factor = torch.clamp(limit / (norm + _NORM_EPSILON), max=1.0)
    for group in by_placement(_grads(parameters)):
        foreach_mul_([_local(grad) for grad in group], factor.to(group[0].device))


def _grads(parameters: Sequence[Tensor]) -> list[Tensor]:
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def _values(grad: Tensor) -> Tensor:
    return grad.coalesce().values() if grad.is_sparse else grad


def _local(grad: Tensor) -> Tensor:
    """The dense tensor that holds this rank's elements, to be changed in place."""
    return sparse_values(grad) if grad.is_sparse else local(grad)
