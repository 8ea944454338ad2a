"""Following the calls of modules within modules, outside compiled regions."""

import threading
from typing import Any, Protocol

from torch import nn
from torch.compiler import is_dynamo_compiling

from gradtight._torch.calls import CALL_IMPL
from gradtight._torch.compiler import uncompiled
from gradtight.probe.hooks import Hooks


class CallListener(Protocol):
    wanted: bool

    def entered(self, module: nn.Module, arguments: Any, outer: Any) -> Any:
        """Gives a token for this call, which is `outer` to the calls within it; or None to pass over them all."""

    def left(self, token: Any, module: nn.Module, output: Any) -> None: ...


_OUTERMOST = ()


class _Running(threading.local):
    token: Any = _OUTERMOST


def follow_modules(hooks: Hooks, listener: CallListener) -> None:
    """The patch stays while nothing is wanted: a compiled function would be compiled again if it came and went."""
    original: Any = getattr(nn.Module, CALL_IMPL, None)
    running = _Running()

    @uncompiled
    def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not listener.wanted or running.token is None:
            return original(module, *args, **kwargs)
        outer = running.token
        token = running.token = hooks.run(listener.entered, module, [args, kwargs], outer or None)
        try:
            output = original(module, *args, **kwargs)
        finally:
            running.token = outer
        if token is not None:
            hooks.run(listener.left, token, module, output)
        return output

    hooks.replace(nn.Module, CALL_IMPL, _call_impl)
