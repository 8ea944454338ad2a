"""Steps that a loop leaves out by itself after an overflow, without going through `GradScaler.step`."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch.amp import GradScaler
from torch.utils.weak import WeakIdKeyDictionary

from gradtight.probe.hooks import Hooks
from gradtight.probe.scalers import UnscaleCall
from gradtight.probe.sites import call_site
from gradtight.probe.steps import StepCall, innermost


class SkippedSteps:
    """Reports an optimizer that a scaler unscaled, and that had not stepped when the scaler backed off."""

    def __init__(self, hooks: Hooks, skipped: Callable[[StepCall], None]) -> None:
        self._skipped = skipped
        self._waiting = WeakIdKeyDictionary()
        hooks.around(GradScaler, "update", self._updating, self._updated)

    def stepped(self, optimizer: Any) -> None:
        self._waiting.pop(innermost(optimizer), None)

    def unscaling(self, call: UnscaleCall) -> None:
        self._waiting[innermost(call.optimizer)] = ref(call.scaler)

    def _updating(self, scaler: GradScaler, *_: Any, **__: Any) -> tuple[GradScaler, float] | None:
        return (scaler, scaler.get_scale()) if self._waiting else None

    def _updated(self, token: tuple[GradScaler, float], *_: object) -> None:
        scaler, before = token
        for optimizer in [key for key, owner in self._waiting.items() if owner() is scaler]:
            del self._waiting[optimizer]
            if scaler.get_scale() < before:
                self._skipped(StepCall(optimizer, call_site(), skipped=True, rounds=1))
