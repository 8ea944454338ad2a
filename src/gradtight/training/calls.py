"""Which networks really run: each call of a module that no other module made.

torch's own way, a global forward hook, splits compiled graphs and sends every module down a slow path. So
`nn.Module.__call__` is wrapped, once and for good, in a way that leaves nothing in a compiled graph.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch._C._dynamo import eval_frame  # no public way keeps the compiler out of a frame at no cost for each call
from torch.compiler import is_dynamo_compiling

Watcher = Callable[[nn.Module, Any, Any], object]  # takes a network, and its call's args and kwargs or None


class _Thread(threading.local):
    def __init__(self) -> None:
        self.is_in_module = False
        self.watchers: list[Watcher] = []


_thread = _Thread()
_on_all_threads: list[Watcher] = []
traced: WeakSet[nn.Module] = WeakSet()
"""The modules with buffers that compiled functions call. Python sees such a call only once, as torch traces it."""


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Inside, `watcher` is called before each network that this thread calls."""
    _wrap_calls()
    begin_anew()
    watchers = _thread.watchers
    try:
        watchers.append(watcher)
        yield
    finally:
        watchers.remove(watcher)


@cache
def watch_from_now_on(watcher: Watcher) -> None:
    _wrap_calls()
    _on_all_threads.append(watcher)


def begin_anew() -> None:
    """Count the next calls as outermost. Lightning runs a whole training step inside one call of its DDP wrapper."""
    _thread.is_in_module = False


def is_in_backward() -> bool:
    """Whether a backward makes the call, as it makes a checkpoint's second forward."""
    return torch._C._current_graph_task_id() != -1  # no public name


@cache
def _wrap_calls() -> None:
    from torch._dynamo.comptime import comptime  # slow to import; it runs a function while torch traces

    original = nn.Module.__call__

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            comptime(_tell_of_traced)
            return original(module, *args, **kwargs)
        if _thread.is_in_module:
            return original(module, *args, **kwargs)
        try:
            _thread.is_in_module = True
            _tell(module, args, kwargs)
            return original(module, *args, **kwargs)
        finally:
            _thread.is_in_module = False

    # After a graph break these run as plain Python, and the compiler would start a graph in each.
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    eval_frame.set_code_exec_strategy(call.__code__, eval_frame._FrameExecStrategy(skip, default))
    eval_frame.set_code_exec_strategy(_tell.__code__, eval_frame._FrameExecStrategy(skip, skip))
    nn.Module.__call__ = wraps(original)(call)  # type: ignore[method-assign]


def _tell(network: nn.Module, args: Any, kwargs: Any) -> None:
    for watcher in (*_on_all_threads, *_thread.watchers):
        watcher(network, args, kwargs)


def _tell_of_traced(context: Any) -> None:
    if _thread.is_in_module:  # a compiled module, whose own call was seen
        return
    variable = context.get_local("module")._i_will_not_complain_if_bc_breaks_VariableTracker()
    if isinstance(module := getattr(variable, "value", None), nn.Module) and "_buffers" in vars(module):
        if next(module.buffers(), None) is not None:
            traced.add(module)
        _tell(module, None, None)
