"""What optimizers, their schedulers and the loss scaler have no public way to."""

from collections.abc import Iterator
from typing import Any

from gradtight._torch.check import require

FIND_OVERFLOW = "_check_inf_per_device"
"""Ahead of a fused step, a `GradScaler` runs its unscaling with a factor of 1 in this method, to find overflows."""
require(f"torch.amp.GradScaler.{FIND_OVERFLOW}")


# Keys of `state_dict()`. A scheduler's private ones say how far it has come, but for these, which are its settings.
PRIVATE_SCHEDULER_SETTINGS = ("_schedulers", "_milestones", "_schedule_phases")
LAST_RATES = "_last_lr"
SCALER_POSITION = ("scale", "_growth_tracker")


def nested_schedulers(scheduler: Any) -> Iterator[Any]:
    """A scheduler, and those that it runs as a SequentialLR or a ChainedScheduler."""
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from nested_schedulers(inner)


def schedule_functions(scheduler: Any) -> Iterator[Any]:
    """Those of LambdaLR, MultiplicativeLR and CyclicLR, which their state leaves out."""
    for each in nested_schedulers(scheduler):
        yield from getattr(each, "lr_lambdas", ())
        if (function := getattr(each, "_scale_fn_custom", None)) is not None:
            yield function
