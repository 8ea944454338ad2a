"""A `GradScaler`'s unscaling of an optimizer's gradients."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch.amp import GradScaler

from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site, call_site


class UnscaleCall(NamedTuple):
    scaler: GradScaler
    optimizer: Any
    scale: float
    site: Site


def watch_unscales(
    hooks: Hooks, begin: Callable[[UnscaleCall], object], end: Callable[[UnscaleCall, BaseException | None], object]
) -> None:
    """Also where `GradScaler.step` unscales by itself. A disabled scaler is left out."""

    def before(scaler: GradScaler, optimizer: Any) -> UnscaleCall | None:
        if not scaler.is_enabled():
            return None
        call = UnscaleCall(scaler, optimizer, scaler.get_scale(), call_site())
        begin(call)
        return call

    hooks.around(GradScaler, "unscale_", before, lambda call, _, error: end(call, error))
