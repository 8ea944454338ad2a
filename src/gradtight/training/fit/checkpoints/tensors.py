"""Tensors as safetensors can hold them (whole, dense, real, contiguous, on the CPU), and back."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

from gradtight.errors import GradtightError


def layout_of(tensor: Tensor, path: str) -> dict[str, Any]:
    """What `stored` loses of a dense tensor."""
    layout: dict[str, Any] = {}
    if tensor.device.type != "cpu":
        layout["accelerator"] = True
    if tensor.is_complex():
        layout["complex"] = True
    if isinstance(tensor, DTensor):
        if any(type(placement) not in (Shard, Replicate, Partial) for placement in tensor.placements):
            raise GradtightError(f"Cannot checkpoint {path}, placed as {tensor.placements}. Use FSDP2 alone.")
        layout["shards"] = [p.dim if isinstance(p, Shard) else None for p in tensor.placements]
    elif not tensor.is_contiguous():
        # Fused optimizers take for granted that their state is laid out like its parameter.
        layout["order"] = sorted(range(tensor.dim()), key=tensor.stride().__getitem__, reverse=True)
    return layout


def stored(tensor: Tensor) -> Tensor:
    """A copy for the file. For a sharded tensor, all ranks must call this."""
    tensor = tensor.detach()
    if isinstance(tensor, DTensor):
        tensor = tensor.full_tensor()
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu").copy_(tensor)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def revived(tensor: Tensor, layout: dict[str, Any], device: torch.device) -> Tensor:
    """The whole tensor, in memory of its own."""
    if layout.get("complex"):
        tensor = torch.view_as_complex(tensor)
    order = layout.get("order", range(tensor.dim()))
    where = device if layout.get("accelerator") else "cpu"
    return torch.empty_permuted(tensor.shape, list(order), dtype=tensor.dtype, device=where).copy_(tensor)


def sharded_as_saved(tensor: Tensor, shards: list[int | None], mesh: DeviceMesh) -> Tensor:
    placements = [Replicate() if dim is None else Shard(dim) for dim in shards]
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def bytes_of(tensor: Tensor) -> memoryview:
    flat = tensor.detach().cpu().resolve_conj().resolve_neg().flatten()
    if flat.stride(0) != 1:
        flat = flat.clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().data
