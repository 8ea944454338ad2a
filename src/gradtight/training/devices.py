"""Where an Engine computes, when its parameters are not all in one place."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from gradtight._torch.pytree import map_leaves
from gradtight.training.dtensors import mesh_of

CPU = torch.device("cpu")


def devices_of(parameters: Iterable[Tensor], modules: Iterable[nn.Module]) -> list[torch.device]:
    """The accelerators in use, or else the CPU alone. Autocast is for the kind of the first."""
    tensors = chain(parameters, *(module.parameters() for module in modules))
    return [each for each in dict.fromkeys(map(_computes_on, tensors)) if each.type not in ("cpu", "meta")] or [CPU]


def device_for_batches(parameters: Iterable[Tensor]) -> torch.device:
    """That of the first network. A lone number, such as SAC's `log_alpha`, may be on the CPU beside any of them."""
    return _computes_on(min(parameters, key=lambda each: not nn.parameter.is_lazy(each) and each.numel() == 1))


def moved(batch: Any, device: torch.device) -> Any:
    """Its tensors on the device. Whatever has a `to` of its own, as a PackedSequence does, knows best what to move."""

    def move(item: Any) -> Any:
        if isinstance(item, Tensor):
            # CUDA keeps the source until it is copied. MPS may read it after it has been freed.
            return item.to(device, non_blocking=device.type == "cuda")
        result = item.to(device)
        return item if result is None else result

    return map_leaves(move, batch, _can_move)


def _can_move(item: object) -> bool:
    return callable(getattr(type(item), "to", None)) and not isinstance(item, nn.Module)


def _computes_on(parameter: Tensor) -> torch.device:
    """FSDP2 may keep a shard on the CPU, and computes on its mesh's device all the same."""
    mesh = mesh_of(parameter)
    if mesh is None or mesh.device_type == parameter.device.type:
        return parameter.device
    return torch.device(mesh.device_type, torch.get_device_module(mesh.device_type).current_device())
