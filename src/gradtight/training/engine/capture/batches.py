"""What a graph fixes of a batch: everything but the values in its tensors."""

from collections.abc import MutableMapping
from dataclasses import is_dataclass
from enum import Enum
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradtight._torch.pytree import map_tensors, tensors_in
from gradtight.training.engine.capture.device import CudaDevice
from gradtight.training.engine.capture.obstacles import Obstacle

PLAIN = (int, float, complex, str, bytes, type(None), Enum, range, torch.dtype, torch.device)


def layout_of(batch: Any, tensors: list[Tensor]) -> Any:
    """The structure, shapes and plain values. The tensors are appended to `tensors`."""
    kind = type(batch)
    if kind is Tensor and batch.layout is torch.strided and not batch.requires_grad and not batch.is_nested:
        tensors.append(batch)
        return batch.shape, batch.stride(), batch.dtype, batch.device
    if isinstance(batch, list | tuple):
        return kind, *[layout_of(each, tensors) for each in batch]
    if isinstance(batch, MutableMapping):
        return kind, *[(key, layout_of(each, tensors)) for key, each in batch.items()]
    if isinstance(batch, PLAIN):
        return kind, batch
    if (is_dataclass(kind) or kind is SimpleNamespace) and hasattr(batch, "__dict__"):
        return kind, layout_of(vars(batch), tensors)
    what = "a tensor that is sparse, of a subclass or requires gradient" if isinstance(batch, Tensor) else kind.__name__
    raise Obstacle(f"has {what} in its batch", "Make the batch of plain tensors, in dicts, lists or dataclasses.")


def repeats_in(tensors: list[Tensor]) -> tuple[int, ...]:
    """Which of them are one tensor, as a language model's inputs and labels often are."""
    places = {id(each): index for index, each in enumerate(tensors)}
    return tuple(places[id(each)] for each in tensors)


def refuse_unfit(tensors: list[Tensor], device: CudaDevice) -> None:
    for each in tensors:
        if not device.holds(each):
            raise Obstacle("has a tensor in its batch that is not on the GPU", "Move it there before `step`.")
        if any(size > 1 and not stride for size, stride in zip(each.shape, each.stride(), strict=True)):
            raise Obstacle("has an expanded tensor in its batch", "Make it `contiguous()`.")


def static_copy(batch: Any) -> Any:
    """With the same strides, for they choose the kernels. A tensor that stands in two places is copied once."""
    copies = {each: each.new_empty_strided(each.shape, each.stride()).copy_(each) for each in set(tensors_in(batch))}
    return map_tensors(copies.__getitem__, batch)
