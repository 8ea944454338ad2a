"""Seeing all ranks' outputs or buffers on each of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradtight._torch.pytree import map_tensors, tensors_in
from gradtight.errors import GradtightError
from gradtight.training.distributed.world import world


def gather(value: Any) -> Any:
    """What all ranks hold, detached, on every rank. All must call it; one process gets the same shapes of result.

    Of nested tensors: the same nesting, each tensor joined along dimension 0 (scalars are stacked). The ranks'
    lengths may differ. Of a module: its buffers by name, each stacked by rank.
    """
    if isinstance(value, nn.Module):
        value = {name: buffer.unsqueeze(0) for name, buffer in value.named_buffers()}
    value = map_tensors(lambda tensor: torch.atleast_1d(tensor.detach()), value)
    everyone = world().all_gather([(tuple(tensor.shape), tensor.dtype) for tensor in tensors_in(value)])
    if len(everyone) == 1:
        return map_tensors(Tensor.clone, value)
    if len({tuple((shape[1:], dtype) for shape, dtype in each) for each in everyone}) > 1:
        raise GradtightError(f"gt.gather needs tensors that differ between ranks only in length, and got {everyone}.")
    lengths = iter(zip(*([shape[0] for shape, _ in each] for each in everyone), strict=True))
    return map_tensors(lambda tensor: _joined(tensor, next(lengths)), value)


def _joined(tensor: Tensor, lengths: tuple[int, ...]) -> Tensor:
    padded = tensor.new_zeros((max(lengths), *tensor.shape[1:]))
    padded[: len(tensor)] = tensor
    pieces = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(pieces, padded, group=world().groups_for(tensor.device)[0])
    return torch.cat([piece[:length] for piece, length in zip(pieces, lengths, strict=True)])
