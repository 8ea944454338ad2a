"""Turning torch's own handling of gradients into events: clearing, clipping and unscaling."""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradtight.probe.clips import ClipCall, watch_clips
from gradtight.probe.events import Clear, Clip, Event, Unscale
from gradtight.probe.gradients import Gradients
from gradtight.probe.hooks import Hooks
from gradtight.probe.passes import Passes
from gradtight.probe.registry import Registry, Slot, params_of
from gradtight.probe.sites import call_site


class Handling:
    def __init__(
        self,
        hooks: Hooks,
        registry: Registry,
        gradients: Gradients,
        passes: Passes,
        emit: Callable[[Event], object],
    ) -> None:
        self._registry = registry
        self._gradients = gradients
        self._passes = passes
        self._emit = emit
        self._clipped: list[Slot] = []
        watch_clips(hooks, self)
        hooks.around(Optimizer, "zero_grad", self._take_optimizer, self._cleared)
        hooks.around(nn.Module, "zero_grad", self._take_module, self._cleared)
        hooks.around(GradScaler, "unscale_", self._unscale_begin, self._unscale_end)
        # Private: ahead of a fused step, the scaler runs its unscaling with a factor of 1 to find overflows.
        hooks.around(GradScaler, "_check_inf_per_device", lambda _, o: self._take_optimizer(o), self._release)

    def clip_begin(self, call: ClipCall) -> None:
        self._registry.refresh()
        leaves = [tensor for tensor in call.parameters if tensor.is_leaf]
        self._clipped = self._take([self._registry.slot(tensor) for tensor in leaves])

    def clip_end(self, call: ClipCall) -> None:
        slots, self._clipped = self._clipped, []
        self._release(slots)
        norm = float(call.norm) if self._gradients.close and type(call.norm) is Tensor else None
        self._emit(Clip(params_of(slots), call.site, call.limit, call.by_norm, norm))

    def _take_optimizer(self, optimizer: Optimizer, *_: Any, **__: Any) -> list[Slot]:
        return self._take(self._known(t for group in optimizer.param_groups for t in group["params"]))

    def _take_module(self, module: nn.Module, *_: Any, **__: Any) -> list[Slot]:
        return self._take(self._known(module.parameters()))

    def _known(self, tensors: Iterable[Tensor]) -> list[Slot]:
        return [slot for slot in map(self._registry.find, tensors) if slot]

    def _take(self, slots: list[Slot]) -> list[Slot]:
        self._passes.catch_up(slots)
        self._gradients.busy = True
        return slots

    def _release(self, slots: list[Slot], *_: object) -> None:
        self._gradients.busy = False
        self._gradients.accept(slots)

    def _cleared(self, slots: list[Slot], *_: object) -> None:
        held = params_of(slot for slot in slots if slot.state)
        self._release(slots)
        if held:
            self._emit(Clear(held, call_site()))

    def _unscale_begin(self, scaler: GradScaler, optimizer: Optimizer) -> tuple[list[Slot], float] | None:
        return (self._take_optimizer(optimizer), scaler.get_scale()) if scaler.is_enabled() else None

    def _unscale_end(self, token: tuple[list[Slot], float], _: object, error: BaseException | None) -> None:
        slots, scale = token
        self._release(slots)
        if error is None and scale:
            self._emit(Unscale(params_of(slots), scale, call_site()))
