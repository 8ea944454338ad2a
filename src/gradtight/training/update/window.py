"""The gradient that an Updater has gathered since its last step, kept out of everybody's reach."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gradtight.training.autograd.backward import Gradients


class Window:
    """`grads` is this rank's weighted sum over `calls` calls, under a framework's loss scale `scale`."""

    def __init__(self) -> None:
        self.grads: Gradients = {}
        self.calls = 0
        self.weight = 0.0
        self.scale: Tensor | None = None

    def add(self, grads: Gradients, weight: float, scale: Tensor | None) -> None:
        if scale is not None:
            self.rescale(scale)
        add_into(self.grads, grads)
        self.calls += 1
        self.weight += weight

    def rescale(self, scale: Tensor | None) -> None:
        """Follow a framework's one scaler, which another optimizer's step may have changed."""
        if self.grads and self.scale is not None and scale is not None:
            ratio = scale / self.scale
            for grad in self.grads.values():
                grad.mul_(ratio.to(grad.device))
        self.scale = scale

    def state_dict(self, parameters: Sequence[Tensor]) -> dict[str, Any]:
        return {
            "calls": self.calls,
            "weight": self.weight,
            "scale": None if self.scale is None else self.scale.item(),
            "grads": {index: self.grads[each].clone() for index, each in enumerate(parameters) if each in self.grads},
        }

    def load_state_dict(self, state: dict[str, Any], parameters: Sequence[Tensor]) -> None:
        self.calls, self.weight = state["calls"], state["weight"]
        self.scale = None if state["scale"] is None else torch.tensor(state["scale"], device=parameters[0].device)
        saved = {parameters[int(index)]: grad for index, grad in state["grads"].items()}
        self.grads = {parameter: _copy_for(parameter, grad) for parameter, grad in saved.items()}


def add_into(sums: Gradients, grads: Gradients) -> None:
    """Add `grads` to `sums`, which takes over their memory."""
    if not sums:
        sums.update(grads)
        return
    for parameter, grad in grads.items():
        if (held := sums.get(parameter)) is None:
            sums[parameter] = grad
        elif held.is_sparse and not grad.is_sparse:
            sums[parameter] = grad.add_(held)
        else:
            held.add_(grad)


def multiply(grads: Gradients, factor: float) -> Gradients:
    if factor != 1:
        for grad in grads.values():
            grad.mul_(factor)
    return grads


def _copy_for(parameter: Tensor, grad: Tensor) -> Tensor:
    """A fused optimizer needs a gradient to be laid out as its parameter is, and a file does not keep layouts."""
    if grad.is_sparse or type(grad) is not type(parameter.data):
        return grad.to(parameter.device, copy=True)
    return torch.empty_like(parameter, dtype=grad.dtype).copy_(grad)
