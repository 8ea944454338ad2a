"""Turning torch's own handling of gradients into events: clearing, clipping and unscaling."""

import sys
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from gradtight.audit.events import Clear, Clip, ScaleRead, Unscale
from gradtight.audit.observer.backwards import Backwards
from gradtight.audit.observer.gradients import Gradients
from gradtight.audit.observer.probe import Observed
from gradtight.audit.observer.registry import Leaf, params_of
from gradtight.probe.clips import ClipCall, watch_clips
from gradtight.probe.sites import Site, author_of, call_site


class Clips:
    """While torch handles gradients, `Gradients` is told that the accesses to `.grad` are not the program's."""

    def __init__(self, observed: Observed, gradients: Gradients, backwards: Backwards) -> None:
        hooks = observed.hooks
        self._registry = observed.registry
        self._sampling = observed.sampling
        self._emit = observed.emit
        self._gradients = gradients
        self._backwards = backwards
        self._was_in_torch = False
        self._clipped: list[Leaf] | None = None
        watch_clips(hooks, self)
        hooks.around(Optimizer, "zero_grad", self._clear_begin, self._clear_end)
        hooks.around(nn.Module, "zero_grad", self._clear_begin, self._clear_end)
        hooks.around(GradScaler, "unscale_", self._unscale_begin, self._unscale_end)
        hooks.around(GradScaler, "get_scale", self._scale_asked)
        # Private: ahead of a fused step, the scaler runs its unscaling with a factor of 1 to find overflows.
        hooks.around(GradScaler, "_check_inf_per_device", lambda _, o: self._take_optimizer(o), self._release)

    def clip_begin(self, call: ClipCall) -> None:
        if self._sampling.skips((call.site, len(call.parameters))):
            return
        self._registry.refresh()
        self._clipped = self._take([self._registry.leaf(tensor) for tensor in call.parameters if tensor.is_leaf])

    def clip_end(self, call: ClipCall) -> None:
        leaves, self._clipped = self._clipped, None
        if leaves is None:
            return
        self._release(leaves)
        norm = float(call.norm) if self._gradients.full_trace and type(call.norm) is Tensor else None
        self._emit(Clip(params_of(leaves), call.site, call.limit, call.by_norm, norm))

    def _take_optimizer(self, optimizer: Optimizer) -> list[Leaf]:
        return self._take(self._known([tensor for group in optimizer.param_groups for tensor in group["params"]]))

    def _known(self, tensors: Iterable[Tensor]) -> list[Leaf]:
        leaves = self._registry.leaves
        return [leaf for tensor in tensors if (leaf := leaves.get(id(tensor))) and leaf.tensor() is tensor]

    def _take(self, leaves: list[Leaf]) -> list[Leaf]:
        self._backwards.catch_up(leaves)
        self._was_in_torch, self._gradients.in_torch = self._gradients.in_torch, True
        return leaves

    def _release(self, leaves: list[Leaf], *_: object) -> None:
        self._gradients.in_torch = self._was_in_torch
        self._gradients.accept(leaves)

    def _clear_begin(self, holder: Optimizer | nn.Module, *_: Any, **__: Any) -> tuple[list[Leaf], Site] | None:
        site = call_site()
        if self._sampling.skips(site):
            return None
        if isinstance(holder, nn.Module):
            return self._take(self._known(holder.parameters())), site
        return self._take_optimizer(holder), site

    def _clear_end(self, token: tuple[list[Leaf], Site], *_: object) -> None:
        leaves, site = token
        held = params_of([leaf for leaf in leaves if leaf.state])
        self._release(leaves)
        if held:
            self._emit(Clear(held, site))

    def _scale_asked(self, _: GradScaler) -> None:
        caller = sys._getframe(3)  # past `Hooks.run` and the wrapper
        if author_of(caller.f_code.co_filename) != "plumbing":
            self._emit(ScaleRead())

    def _unscale_begin(self, scaler: GradScaler, optimizer: Optimizer) -> tuple[list[Leaf], float] | None:
        return (self._take_optimizer(optimizer), scaler.get_scale()) if scaler.is_enabled() else None

    def _unscale_end(self, token: tuple[list[Leaf], float], _: object, error: BaseException | None) -> None:
        leaves, scale = token
        self._release(leaves)
        if error is None and scale:
            self._emit(Unscale(params_of(leaves), scale, call_site()))
