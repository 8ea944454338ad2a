"""The profiler's labels. One costs more than a small network's layer, so there is none unless a profiler reads it."""

from typing import Any

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from gradtight.training.autograd.steps import watch_plain_optimizers

is_profiling = torch.autograd._profiler_enabled  # no public name

# torch wraps each optimizer's `step` to label it and to call its hooks. Up to this version, it does nothing else.
_WRAPPER = Optimizer.profile_hook_step(len).__code__ if torch.__version__ < "2.14" else None


def step(optimizer: Any, *closure: Any) -> None:
    """`optimizer.step()`, without torch's wrapper where that has no label to give and no hook to call."""
    method = optimizer.step
    if _WRAPPER and getattr(method, "__code__", None) is _WRAPPER and not _is_observed(method.__self__):
        method.__wrapped__(method.__self__, *closure)
    else:
        method(*closure)


def _is_observed(optimizer: Optimizer) -> bool:
    own_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    others = _global_optimizer_pre_hooks or _global_optimizer_post_hooks.keys() - {watch_plain_optimizers()}
    return bool(own_hooks or others or is_profiling())
