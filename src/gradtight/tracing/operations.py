"""A function mode that follows a forward during a close look, and keeps out of what it would change."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from gradtight._torch.compiler import uncompiled
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Line, call_site

Seen = Callable[[str, Sequence[Any], dict[str, Any], Any], object]
Editing = Callable[[torch.Tensor], Callable[[], object] | None]

# In eval mode these take a fused path, with other rounding, unless a function mode is on.
_FAST_PATHS = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
# A rollout or a validation between two steps can be long, and needs no close look.
_MOST_OPERATIONS = 50_000
_PASSED_ON = frozenset({"data", "grad", "T", "mT", "real", "imag"})
_IGNORED = frozenset({"size", "dim", "__len__", "numel", "backward", "is_floating_point", "__hash__", "stride"})


class Tracer(TorchFunctionMode):
    """`editing(tensor)` is called ahead of an in-place operation, and what it returns behind it."""

    def __init__(self, hooks: Hooks, seen: Seen, editing: Editing) -> None:
        super().__init__()
        self.wanted = False
        self.budget = _MOST_OPERATIONS
        self.compiled: set[Line] = set()
        self._hooks = hooks
        self._seen = seen
        self._editing = editing
        self._thread: int | None = None
        self._compiled_call: int | None = None
        self._fast_paths = 0
        self._guarded = False
        self._process = os.getpid()
        for kind in _FAST_PATHS:
            self._keep_out_of(kind)
        hooks.callback(self.suspend)

    @uncompiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or not self.wanted or self.budget <= 0:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
            if name not in _PASSED_ON:
                return func(*args, **kwargs)
        elif func is torch.autograd.grad:
            name = "autograd.grad"
        # Private: under `vmap` and its kin, tensors are stand-ins that cannot be looked at.
        if name in _IGNORED or torch._C._are_functorch_transforms_active():
            return func(*args, **kwargs)
        self.budget -= 1
        in_place = name.endswith("_") and (name in ("__setitem__", "__set__") or not name.endswith("__"))
        edited = self._hooks.run(self._editing, args[0]) if in_place and args else None
        result = func(*args, **kwargs)
        if edited:
            self._hooks.run(edited)
        self._hooks.run(self._seen, name, args, kwargs, result)
        return result

    def renew(self) -> None:
        self.budget = _MOST_OPERATIONS

    def resume(self) -> None:
        """Be on if wanted, and off if not. Call it only between torch's operations."""
        if not self.wanted or self.budget <= 0 or self._process != os.getpid():
            self.suspend()
        elif self._thread is None and self._compiled_call is None and not self._fast_paths and _can_enter():
            modes = _pop_all()
            # Under the program's own modes, which pop whatever is on top, but over a default device's.
            bottom = 1 if modes and type(modes[0]).__name__ == "DeviceContext" else 0
            _push_all([*modes[:bottom], self, *modes[bottom:]])
            self._thread = threading.get_ident()

    def suspend(self) -> bool:
        if self._thread != threading.get_ident() or torch._C._current_graph_task_id() != -1:
            return False
        modes = _pop_all()
        others = [mode for mode in modes if mode is not self]
        _push_all(others)
        # It is off the stack while one of its own operations runs, and torch will put it back.
        if len(others) < len(modes):
            self._thread = None
        return self._thread is None

    def _keep_out_of(self, kind: type[nn.Module]) -> None:
        @uncompiled
        def _call_impl(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or module.training:
                return nn.Module._call_impl(module, *args, **kwargs)
            self._fast_paths += 1
            was_on = self._thread is not None and self._hooks.run(self.suspend)
            try:
                result = nn.Module._call_impl(module, *args, **kwargs)
            finally:
                self._fast_paths -= 1
                if self.wanted:
                    self._hooks.run(self.resume)
            if was_on:
                self._hooks.run(self._seen, kind.__name__, [*args, list(module.parameters())], kwargs, result)
            return result

        self._hooks.replace(kind, "_call_impl", _call_impl)

    def guard_compiler(self) -> None:
        """Leave the stack for the length of each compiled call: the compiler would trace the mode too."""
        frames: Any = sys.modules.get("torch._dynamo.eval_frame")
        if self._guarded or frames is None:
            return
        self._guarded = True
        # Private: every compiled function calls this on its way in, and again on its way out.
        original = frames._maybe_set_eval_frame

        @uncompiled
        def switch(callback: Any) -> Any:
            caller = sys._getframe(1)
            if self._compiled_call == id(caller):
                self._compiled_call = None
                self._hooks.run(self.resume)
            elif callback and self._compiled_call is None and caller.f_code.co_name == "compile_wrapper":
                self._compiled_call = id(caller)
                self._hooks.run(self._entering)
            return original(callback)

        self._hooks.replace(frames, "_maybe_set_eval_frame", switch)

    def _entering(self) -> None:
        self.suspend()
        if self.wanted and len(self.compiled) < 8:
            self.compiled.add(call_site().line)


# Private, all three: `with mode:` cannot span two calls of a hook, nor go under another mode.
def _can_enter() -> bool:
    return torch._C._current_graph_task_id() == -1


def _pop_all() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_all(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)
