"""Small summaries of tensors of any layout. None of them changes a tensor or draws a random number."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from gradtight._torch.tensors import foreach_norm, local_part, sparse_values

# Enough to estimate a norm or a cosine to a few percent.
_SAMPLES = 512


def dense(tensor: Tensor) -> Tensor:
    """The real numbers that this process holds of a tensor, which may be sharded, sparse or complex."""
    tensor = local_part(tensor).detach()
    if tensor.layout is not torch.strided:
        tensor = sparse_values(tensor) if tensor.is_sparse else tensor.values()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor if address(tensor) else torch.zeros(1)


def address(tensor: Tensor) -> int:
    """Where its storage starts. It is 0 if there is none: on `meta`, or once FSDP has freed it."""
    try:
        return tensor.untyped_storage().data_ptr() if tensor.numel() else 0
    except (RuntimeError, NotImplementedError):
        return 0


def extremes(tensor: Tensor) -> tuple[float, float]:
    """Enough to tell cleared, rescaled and rewritten apart, in one pass."""
    low, high = torch.aminmax(dense(tensor))
    return low.item(), high.item()


def fingerprint(tensor: Tensor) -> float:
    values = dense(tensor)
    wide = torch.promote_types(values.dtype, torch.float32)
    return float(values.sum(dtype=torch.float32) + torch.linalg.vector_norm(values, dtype=wide))


def is_finite(tensor: Tensor) -> bool:
    if type(tensor) is Tensor and tensor.ndim == 0 and tensor.is_floating_point() and not tensor.is_meta:
        return math.isfinite(tensor.item())
    return all(map(math.isfinite, extremes(tensor)))


def norms(tensors: list[Tensor]) -> list[float]:
    """With one wait for the device."""
    if not tensors:
        return []
    plain = [
        t if type(t) is Tensor and t.layout is torch.strided and not t.requires_grad else dense(t) for t in tensors
    ]
    found = foreach_norm(plain)
    if found[0].is_cpu:
        return list(map(Tensor.item, found))
    return list(torch.stack([norm.to(found[0].device, torch.float32) for norm in found]).tolist())


def sample(tensor: Tensor) -> Any:
    """Evenly spaced values on the CPU, scaled so that its norm estimates the tensor's."""
    if tensor.layout is not torch.strided:
        return None
    flat = dense(tensor).reshape(-1)
    # An odd stride does not fall in step with the usual power-of-two widths.
    picked = flat[:: len(flat) // _SAMPLES | 1]
    return picked.cpu().double() * math.sqrt(len(flat) / len(picked))


def looks_designed(weight: nn.Parameter) -> bool:
    """A filter bank or a basis has few distinct values, unlike anything drawn at random."""
    values = dense(weight).reshape(-1)[:_SAMPLES].abs()
    return weight.ndim > 1 and 1 < len(values.unique()) <= len(values) // 2
