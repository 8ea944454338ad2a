"""The stack of function modes. The public `with mode:` cannot span two calls of a hook, nor go under another mode."""

import sys
from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from gradtight._torch.check import alias, guarded
from gradtight._torch.compiler import uncompiled
from gradtight._torch.patching import Patch

# The name under which a mode sees `no_grad` and its kin, as they begin and end.
SET_GRAD_ENABLED: str = alias("torch._C._set_grad_enabled").__name__
# How the names of the kernels for lists of tensors begin.
FOREACH = "_foreach"

_count = alias("torch._C._len_torch_function_stack")
_pop = alias("torch._C._pop_torch_function_stack")
_push = alias("torch._C._push_on_torch_function_stack")


def insert_mode(mode: TorchFunctionMode) -> None:
    """Under the program's own modes, which pop whatever is on top, but over a default device's."""
    modes = [_pop() for _ in range(_count())][::-1]
    modes.insert(1 if modes and type(modes[0]).__name__ == "DeviceContext" else 0, mode)
    for each in modes:
        _push(each)


def remove_mode(mode: TorchFunctionMode) -> bool:
    """False if it is not there: torch takes a mode off while one of its own operations runs, and puts it back."""
    modes = [_pop() for _ in range(_count())][::-1]
    for each in modes:
        if each is not mode:
            _push(each)
    return mode in modes


@guarded
def around_compiled_calls(entering: Callable[[], object], leaving: Callable[[], object]) -> Patch | None:
    """A patch that tells of each outermost call of a compiled function; None until torch has loaded its compiler."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None:
        return None
    # Every compiled function calls this on its way in, and again on its way out.
    original = frames._maybe_set_eval_frame
    running: int | None = None

    @uncompiled
    def switch(callback: Any) -> Any:
        nonlocal running
        caller = sys._getframe(1)
        if running == id(caller):
            running = None
            leaving()
        elif callback and running is None and caller.f_code.co_name == "compile_wrapper":
            running = id(caller)
            entering()
        return original(callback)

    return Patch(frames, "_maybe_set_eval_frame", switch)
