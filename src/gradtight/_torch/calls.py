"""Watching the calls of modules that no other module makes.

torch's own way, a global forward hook, splits compiled graphs and sends every module down a slow path. So one of
`nn.Module`'s methods is wrapped, in a way that leaves nothing in a compiled graph. Training wraps `__call__`, for
good, and so also sees a module that was compiled in place. The probes come and go, and wrap the method below it,
where training's wrapper cannot get on top of theirs and hold it there.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from gradtight._torch.check import alias, check_torch, require
from gradtight._torch.compiler import uncompiled
from gradtight._torch.modules import is_initialised

Called = Callable[[nn.Module, Any, Any], object]  # takes a module, and its call's args and kwargs

CALL_IMPL = "_call_impl"
"""The method that `nn.Module.__call__` calls, and that runs the hooks and the forward."""
require(f"torch.nn.Module.{CALL_IMPL}")


class Depth(threading.local):
    inside = False
    """A module is running on this thread."""


def wrap_calls(
    original: Any,
    depth: Depth,
    called: Called,
    returned: Callable[[Any], object] | None = None,
    traced: Callable[[nn.Module], object] | None = None,
) -> Callable[..., Any]:
    """A method that tells `called` of each outermost call, and `returned` of its output.

    Python sees a call in a compiled function only once, as torch traces it. `traced` is told of those.
    """
    comptime = _load_comptime() if traced else None

    def tell_traced(context: Any) -> None:
        variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
        module = getattr(variable, "value", None)
        # Inside a compiled module, whose own call was seen, no call is outermost.
        if traced and not depth.inside and isinstance(module, nn.Module) and is_initialised(module):
            traced(module)

    @uncompiled
    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if comptime is not None:
                comptime(tell_traced)
            return original(module, *args, **kwargs)
        if depth.inside:
            return original(module, *args, **kwargs)
        called(module, args, kwargs)
        try:
            depth.inside = True
            output = original(module, *args, **kwargs)
        finally:
            depth.inside = False
        if returned:
            returned(output)
        return output

    return _call_impl


def _load_comptime() -> Any:
    """It runs a function while torch traces, and is slow to import."""
    with suppress(ImportError):  # the check reports it
        import_module("torch._dynamo.comptime")
    require("torch._dynamo.comptime.ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker")
    comptime = alias("torch._dynamo.comptime.comptime")
    check_torch()
    return comptime
