"""A gradient that the user has worked out, as a summand of a loss."""

from typing import Any

import torch
from torch import Tensor


class HandedGradient(torch.autograd.Function):
    """Its value is 0, and its derivative by `output` is `gradient`. What scales the loss thus scales that too."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor) -> Tensor:
        wide = torch.promote_types(output.dtype, torch.float32)  # a loss scale does not fit into 16 bits
        ctx.save_for_backward(gradient.to(output.device, wide))
        return torch.zeros((), dtype=wide.to_real(), device=output.device)

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0] * weight, None
