"""Weights that have become NaN or Inf."""

import math
from typing import Any

import torch
from torch import Tensor

from gradtight.audit.events import Ruin
from gradtight.audit.observer.registry import Owner, params_of
from gradtight.probe.values import extremes


def find_ruin(owner: Owner) -> Ruin | None:
    stepped = {slot: tensor for slot in owner.slots if slot.stepped and (tensor := slot.tensor()) is not None}
    # -Inf alone is how masks are written.
    ruined = {slot: tensor for slot, tensor in stepped.items() if not extremes(tensor)[1] < math.inf}
    if not ruined:
        return None
    return Ruin(owner.opt, params_of(ruined), _lost_eps(owner.optimizer(), next(iter(ruined.values()))))


def _lost_eps(optimizer: Any, weight: Tensor) -> tuple[float, str] | None:
    """Adam's default of 1e-8 is 0 in float16, so that a weight without gradient is moved by 0 / 0."""
    for group in optimizer.param_groups if optimizer else ():
        eps = group.get("eps")
        holds_it = any(weight is other for other in group["params"])
        if holds_it and isinstance(eps, int | float) and torch.tensor(eps, dtype=weight.dtype, device="cpu") == 0:
            return eps, str(weight.dtype).removeprefix("torch.")
    return None
