"""Running a microbatch's forward again as it first ran."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.nests import tensors_in


@contextmanager
def swapped(weights: dict[Tensor, Tensor]) -> Iterator[None]:
    """The parameters have these values inside."""
    present = {parameter: parameter.data for parameter in weights}

    def install(values: dict[Tensor, Tensor]) -> None:
        for parameter, value in values.items():
            parameter.data = value
        torch.clear_autocast_cache()

    install(weights)
    try:
        yield
    finally:
        install(present)


def refuse_if_unlike(replayed: Any, first: Any) -> None:
    """The tolerance is for kernels that sum in no fixed order. Checking waits for the device, so it is done once."""
    for again, once in zip(tensors_in(replayed), tensors_in(first), strict=False):
        if not once.requires_grad:
            continue
        tolerance = max(1e-4, 8 * torch.finfo(once.dtype).eps) * once.detach().norm()
        if again.shape != once.shape or (again.detach() - once.detach()).norm() > tolerance:
            raise GradtightError(
                "The forward gave other values when it was replayed for a microbatch. If it draws from a random "
                "generator of its own, name that in Engine(state=...). It must not change the batch in place, or keep "
                "state outside its modules' buffers."
            )
