"""From a reduced gradient to new weights: unscale once, check, clip, step."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradtight import notices
from gradtight.training.autograd.backward import Gradients
from gradtight.training.autograd.steps import StepRecord, watch_plain_optimizers
from gradtight.training.distributed.parallel_plan import ParallelPlan
from gradtight.training.updater import buffer_guard
from gradtight.training.updater.adapters import Host
from gradtight.training.updater.clipping import (
    checked_norm,
    clip_by_norm,
    clip_by_value,
    quick_norm,
    suits_quick_norm,
    total_norm,
)
from gradtight.training.updater.health import Health, NonFinite

Notify = Callable[[str], None]  # takes the name of a Callback's method


class Stepper:
    def __init__(self, host: Host, clip_norm: float | None, clip_value: float | None, nonfinite: NonFinite) -> None:
        self.host, self.clip_norm, self.clip_value = host, clip_norm, clip_value
        self.health = Health(host.owner, nonfinite)
        self._checks = nonfinite != "ignore"
        self._norm = total_norm
        self.takes_closure = host.optimizer is host.inner and _may_use_closure(host.inner)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "record"}

    def begin_record(self, parameters: list[Tensor]) -> None:
        self.record = StepRecord(self.host.owner, kept_by=self)
        self.record.trained = parameters.copy
        watch_plain_optimizers()
        buffer_guard.start()

    def fit_to(self, layout: ParallelPlan) -> None:
        self.record.trained = layout.leaves
        # Clipping uses the norm, so it must be torch's own to the bit.
        self._norm = quick_norm if self.clip_norm is None and suits_quick_norm(layout.parameters) else total_norm

    def step(self, layout: ParallelPlan, grads: Gradients, notify: Notify | None, *closure: Any) -> tuple[bool, Tensor]:
        """Step on reduced gradients unless they are not finite. Return whether it did, and their norm."""
        host = self.host
        with Showing(layout.parameters, grads):
            scale = None if host.scaler is None else host.unscale(layout.parameters)
            shown = [grad for parameter in layout.parameters if (grad := parameter.grad) is not None]
            norm, is_finite = self._norm(shown), True
            if self._checks or host.scaler is not None:
                norm, is_finite = checked_norm(shown, norm)
            self.mend_buffers(not is_finite)
            if scale is not None:
                norm = norm / scale
            if is_finite:
                if self.clip_norm or self.clip_value:
                    for limit in filter(None, (self.clip_norm, self.clip_value)):
                        notices.clipping(layout.parameters, limit)
                    self._clip(shown, norm, scale)
                if notify:
                    notify("before_step")
                for each in closure:
                    each.begin()
                host.step(*closure)
                self._after_step(layout, grads)
                if notify:
                    notify("after_step")
            else:
                loss_scale = 1.0 if host.scaler is None else host.scaler.get_scale()
                host.skip()
                self.health.skipped(loss_scale, layout.parameters)
            if notify:
                notify("before_clear")
        return is_finite, norm

    def mend_buffers(self, is_lost: bool | Tensor) -> None:
        """After a call's backward, or in place of it. A loss stands for whether it is not finite."""
        if self._checks or self.host.scaler is not None:
            self.health.mended(buffer_guard.mend(is_lost))

    def _clip(self, grads: list[Tensor], norm: Tensor, scale: Tensor | None) -> None:
        if self.clip_norm is not None:
            clip_by_norm(grads, self.clip_norm, norm)
        if self.clip_value is not None:
            clip_by_value(grads, self.clip_value if scale is None else self.clip_value * scale)

    def _after_step(self, layout: ParallelPlan, grads: Gradients) -> None:
        changed = list(grads)
        if layout.is_sharded:
            changed = [leaf for leaf, parameter in layout.leaves().items() if parameter in grads]
        self.record.note(changed)
        # A fused optimizer leaves the versions as they were, which blinds torch's own check for stale graphs.
        torch.autograd.graph.increment_version(changed)
        torch.clear_autocast_cache()
        self.health.stepped(layout.parameters, grads)


def _may_use_closure(optimizer: Any) -> bool:
    """torch's own optimizers do nothing with an optional closure but call it first. Another's may need it."""
    is_torchs = getattr(getattr(type(optimizer), "step", None), "__module__", "").startswith("torch.")
    return not is_torchs and "closure" in inspect.signature(optimizer.step).parameters


class Showing:
    """Puts these gradients, and nothing else, in the parameters' `.grad` for a while."""

    def __init__(self, parameters: Sequence[Tensor], grads: Gradients) -> None:
        self._parameters, self._grads = parameters, grads

    def __enter__(self) -> None:
        self._before = [(parameter, parameter.grad) for parameter in self._parameters]
        show(self._parameters, self._grads)

    def __exit__(self, *_: object) -> None:
        for parameter, grad in self._before:
            parameter.grad = grad


def show(parameters: Sequence[Tensor], grads: Gradients) -> None:
    for parameter in parameters:
        parameter.grad = grads.get(parameter)
