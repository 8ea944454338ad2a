"""Turning torch's own handling of gradients into events: clearing, clipping and unscaling."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradtight.audit.events import AskScale, Clear, Clip, Event, Unscale
from gradtight.audit.observer.backwards import Passes
from gradtight.audit.observer.gradients import Gradients
from gradtight.audit.observer.registry import Registry, Slot, params_of
from gradtight.audit.observer.sampling import Attention
from gradtight.probe.clips import ClipCall, watch_clips
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site, author_of, call_site


class Handling:
    def __init__(
        self,
        hooks: Hooks,
        registry: Registry,
        gradients: Gradients,
        passes: Passes,
        attention: Attention,
        emit: Callable[[Event], object],
    ) -> None:
        self._registry = registry
        self._gradients = gradients
        self._passes = passes
        self._attention = attention
        self._emit = emit
        self._was_busy = False
        self._clipped: list[Slot] | None = None
        watch_clips(hooks, self)
        hooks.around(Optimizer, "zero_grad", self._clear_begin, self._clear_end)
        hooks.around(nn.Module, "zero_grad", self._clear_begin, self._clear_end)
        hooks.around(GradScaler, "unscale_", self._unscale_begin, self._unscale_end)
        hooks.around(GradScaler, "get_scale", self._scale_asked)
        # Private: ahead of a fused step, the scaler runs its unscaling with a factor of 1 to find overflows.
        hooks.around(GradScaler, "_check_inf_per_device", lambda _, o: self._take_optimizer(o), self._release)

    def clip_begin(self, call: ClipCall) -> None:
        if self._attention.skips((call.site, len(call.parameters))):
            return
        self._registry.refresh()
        leaves = [tensor for tensor in call.parameters if tensor.is_leaf]
        self._clipped = self._take([self._registry.slot(tensor) for tensor in leaves])

    def clip_end(self, call: ClipCall) -> None:
        slots, self._clipped = self._clipped, None
        if slots is None:
            return
        self._release(slots)
        norm = float(call.norm) if self._gradients.close and type(call.norm) is Tensor else None
        self._emit(Clip(params_of(slots), call.site, call.limit, call.by_norm, norm))

    def _take_optimizer(self, optimizer: Optimizer) -> list[Slot]:
        return self._take(self._known([tensor for group in optimizer.param_groups for tensor in group["params"]]))

    def _known(self, tensors: Iterable[Tensor]) -> list[Slot]:
        slots = self._registry.slots
        return [slot for tensor in tensors if (slot := slots.get(id(tensor))) and slot.tensor() is tensor]

    def _take(self, slots: list[Slot]) -> list[Slot]:
        self._passes.catch_up(slots)
        self._was_busy, self._gradients.busy = self._gradients.busy, True
        return slots

    def _release(self, slots: list[Slot], *_: object) -> None:
        self._gradients.busy = self._was_busy
        self._gradients.accept(slots)

    def _clear_begin(self, holder: Optimizer | nn.Module, *_: Any, **__: Any) -> tuple[list[Slot], Site] | None:
        site = call_site()
        if self._attention.skips(site):
            return None
        if isinstance(holder, nn.Module):
            return self._take(self._known(holder.parameters())), site
        return self._take_optimizer(holder), site

    def _clear_end(self, token: tuple[list[Slot], Site], *_: object) -> None:
        slots, site = token
        held = params_of([slot for slot in slots if slot.state])
        self._release(slots)
        if held:
            self._emit(Clear(held, site))

    def _scale_asked(self, _: GradScaler) -> None:
        caller = sys._getframe(3)  # past `Hooks.run` and the wrapper
        if author_of(caller.f_code.co_filename) != "plumbing":
            self._emit(AskScale())

    def _unscale_begin(self, scaler: GradScaler, optimizer: Optimizer) -> tuple[list[Slot], float] | None:
        return (self._take_optimizer(optimizer), scaler.get_scale()) if scaler.is_enabled() else None

    def _unscale_end(self, token: tuple[list[Slot], float], _: object, error: BaseException | None) -> None:
        slots, scale = token
        self._release(slots)
        if error is None and scale:
            self._emit(Unscale(params_of(slots), scale, call_site()))
