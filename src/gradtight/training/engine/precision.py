"""The precisions that an Engine computes in."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import torch
from torch import Tensor

from gradtight._torch.pytree import map_tensors

Precision = Literal["32", "bf16", "fp16"]

_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_NO_CONTEXT = nullcontext()


def autocast(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    return _NO_CONTEXT if precision == "32" else torch.autocast(device.type, _HALVES[precision])


def rounding(precision: Precision, output: Tensor) -> float:
    """The relative size of the coarsest rounding on the way to this output that may fall differently another time.

    An accelerator's atomic sums differ in their last bits, and the next layer that rounds its input makes that a whole
    step of its own precision. In 32 bits that may be TF32, which has the ten bits of fp16.
    """
    own = torch.finfo(output.dtype).eps
    if output.is_cpu or output.dtype == torch.float64 or torch.are_deterministic_algorithms_enabled():
        return own
    return max(own, torch.finfo(_HALVES.get(precision, torch.float16)).eps)


def widened(outputs: Any) -> Any:
    """Outputs of one precision, for a loss that runs in another."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in _HALVES.values() else tensor

    return map_tensors(widen, outputs)
