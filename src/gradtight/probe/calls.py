"""Calls of modules, outside compiled regions."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from gradtight.probe.hooks import Hooks, Patch, uncompiled

Called = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], object]


class Depth(threading.local):
    inside = False
    """A module is running on this thread."""


def watch_calls(hooks: Hooks, called: Called, returned: Callable[[Any], object] | None = None) -> tuple[Depth, Patch]:
    """Tell `called(module, args, kwargs)` of each call that no module made, and `returned` of its output."""
    # Private: a global forward hook would split compiled graphs, and slow every module down.
    original = nn.Module._call_impl
    depth = Depth()

    @uncompiled
    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or depth.inside:
            return original(module, *args, **kwargs)
        hooks.run(called, module, args, kwargs)
        depth.inside = True
        try:
            output = original(module, *args, **kwargs)
        finally:
            depth.inside = False
        if returned:
            hooks.run(returned, output)
        return output

    return depth, hooks.replace(nn.Module, "_call_impl", _call_impl)


def is_recomputed() -> bool:
    """The call is made by a running backward, as a checkpoint's second forward is."""
    # Private, as in `backwards`.
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """The call's tensors stand in for others, or something would take note of operations on them."""
    # Private: there is no public way to ask for vmap and its kin, or for a dispatch mode.
    functional = torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack() > 0
    capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return bool(functional or capturing or torch.jit.is_tracing())
