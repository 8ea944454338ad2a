"""Where an optimizer's step, or the averaging, runs: that depends on which of its settings have ever changed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from operator import is_
from typing import Any

import torch
from torch import Tensor

from gradtight._torch.optim import nested_schedulers
from gradtight.training.engine.capture.device import CudaDevice
from gradtight.training.engine.capture.guard import is_same

_FUSED = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD)
_WITH_TENSOR_RATE = (torch.optim.Adam, torch.optim.AdamW)  # fused, they give the same bits with a tensor as a float


class Settings:
    """The `param_groups` of an optimizer.

    While they stay as they are, the graph holds them as constants. A fused Adam's changing rate goes through a tensor.
    Any other change would be frozen, or give other bits, so then the step runs eagerly between two graphs.
    """

    def __init__(self, optimizer: Any, device: CudaDevice) -> None:
        self._optimizer, self._device = optimizer, device
        self._values = self._read()
        self._rates: list[Tensor] = []
        self.vary = False

    def refresh(self) -> bool:
        """Before each batch. False if the graphs that were made so far cannot follow."""
        before, self._values = self._values, self._read()
        if self.vary or (len(before) == len(self._values) and all(map(is_, before, self._values))):
            return True
        groups = self._optimizer.param_groups
        names = [name for group in groups for name in group]
        changed = {name for name, *pair in zip(names, before, self._values, strict=False) if not is_same(*pair)}
        changed.discard("params")  # a loaded state has new lists; the Engine's setup watches what is in them
        if len(before) != len(names) or not changed <= {"lr"} or (changed and not self._takes_tensor_rates()):
            self.vary = True
            return False
        had_rates = bool(self._rates)
        if changed and not had_rates:
            self._rates = [torch.empty((), dtype=self._device.rate_dtype, device=self._device.device) for _ in groups]
        for rate, group in zip(self._rates, groups, strict=False):
            rate.fill_(group["lr"])
        return had_rates or not changed

    def is_fused(self) -> bool:
        return type(self._optimizer) in _FUSED and all(group.get("fused") for group in self._optimizer.param_groups)

    def needs_host(self) -> bool:
        groups = self._optimizer.param_groups
        return self.vary or not (self.is_fused() or all(group.get("capturable", True) for group in groups))

    @contextmanager
    def captured(self, found_inf: Tensor | None) -> Iterator[None]:
        """Round the step in a capture. Nothing else ever sees the optimizer so."""
        with ExitStack() as stack:
            for index, group in enumerate(self._optimizer.param_groups):
                stack.callback(group.update, dict(group))
                if "capturable" in group:  # a fused step is the same with it, and raises without
                    group["capturable"] = True
                if self._rates:
                    group["lr"] = self._rates[index]
            if found_inf is not None:
                self._optimizer.found_inf = found_inf
                stack.callback(delattr, self._optimizer, "found_inf")
            yield

    def _read(self) -> list[Any]:
        return [value for group in self._optimizer.param_groups for value in group.values()]

    def _takes_tensor_rates(self) -> bool:
        are_numbers = all(isinstance(group["lr"], int | float) for group in self._optimizer.param_groups)
        return are_numbers and type(self._optimizer) in _WITH_TENSOR_RATE and self.is_fused()


def advance(scheduler: Any, optimizer: Any, undo: ExitStack) -> None:
    """Move a scheduler on trial, for an optimizer that steps again within the batch."""
    states: list[Any] = [*optimizer.param_groups, *map(vars, nested_schedulers(scheduler))]
    for each in states:
        undo.callback(each.update, dict(each))
        for value in each.values():
            if isinstance(value, Tensor):
                undo.callback(value.copy_, value.clone())
    scheduler.step()
