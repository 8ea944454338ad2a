"""What optimizers, their schedulers and the loss scaler have no public way to."""

from collections.abc import Iterator
from typing import Any

from gradtight._torch.check import alias, guarded, require

FIND_OVERFLOW = "_check_inf_per_device"
"""Ahead of a fused step, a `GradScaler` runs its unscaling with a factor of 1 in this method, to find overflows."""
require(f"torch.amp.GradScaler.{FIND_OVERFLOW}")


# Keys of `state_dict()`. A scheduler's private ones say how far it has come, but for these, which are its settings.
PRIVATE_SCHEDULER_SETTINGS = ("_schedulers", "_milestones", "_schedule_phases")
LAST_RATES = "_last_lr"
SCALER_POSITION = ("scale", "_growth_tracker")
# The attributes of a scaler that a CUDA graph holds on to.
SCALER_SETTINGS = ("_scale", "_growth_tracker", "_growth_factor", "_backoff_factor", "_growth_interval", "_enabled")

# torch can register a hook round a step, but cannot list those that are there.
GLOBAL_STEP_HOOKS: list[dict[int, Any]] = [
    alias(f"torch.optim.optimizer._global_optimizer_{when}_hooks") for when in ("pre", "post")
]


@guarded
def step_hooks(optimizer: Any) -> list[dict[int, Any]]:
    return [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]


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
