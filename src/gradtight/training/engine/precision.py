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


def widened(outputs: Any) -> Any:
    """Outputs of one precision, for a loss that runs in another."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype in _HALVES.values() else tensor

    return map_tensors(widen, outputs)
