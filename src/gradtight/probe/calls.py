"""Calls of modules, outside compiled regions."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from gradtight._torch.calls import CALL_IMPL, Called, Depth, wrap_calls
from gradtight._torch.patching import Patch
from gradtight.probe.hooks import Hooks


def watch_calls(hooks: Hooks, called: Called, returned: Callable[[Any], object] | None = None) -> tuple[Depth, Patch]:
    """Tell `called(module, args, kwargs)` of each call that no module made, and `returned` of its output."""
    depth, original = Depth(), getattr(nn.Module, CALL_IMPL, None)
    tell_returned = partial(hooks.run, returned) if returned else None
    wrapper = wrap_calls(original, depth, partial(hooks.run, called), tell_returned)
    return depth, hooks.replace(nn.Module, CALL_IMPL, wrapper)
