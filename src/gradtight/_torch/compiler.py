"""Keeping `torch.compile` out of our own frames.

The public `torch.compiler.disable` imports the compiler, which takes seconds, breaks graphs and costs at each call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradtight._torch.check import alias, require

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMES = "torch._C._dynamo.eval_frame"
_CAN_SKIP = require(f"{_FRAMES}.set_code_exec_strategy", f"{_FRAMES}._FrameExecStrategy", f"{_FRAMES}._FrameAction")
_frames = alias(_FRAMES)

# Takes the compiler's callback for this thread, or None to turn it off, and gives the one before.
set_compiler: Callable[[Any], Any] = alias(f"{_FRAMES}.set_eval_frame")


def uncompiled(function: Function, *, callees_too: bool = False) -> Function:
    """Keep the compiler from starting a graph in this function, where it is called after a graph break."""
    if _CAN_SKIP:  # it decorates on import, ahead of the check
        actions = _frames._FrameAction
        strategy = _frames._FrameExecStrategy(actions.SKIP, actions.SKIP if callees_too else actions.DEFAULT)
        _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def make_compiled_modules_notice_freezing() -> None:
    """Before 2.13, torch.compile keeps using a graph that it made for frozen parameters after they have thawed."""
    if torch.__version__ < "2.13":
        torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
