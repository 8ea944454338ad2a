"""Calls of modules, outside compiled regions."""

import threading
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from gradtight._torch.compiler import uncompiled
from gradtight._torch.patching import Patch
from gradtight.probe.hooks import Hooks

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
