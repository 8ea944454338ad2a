"""Which networks really run: each call of a module that no other module made."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

from torch import nn

from gradtight._torch.calls import Called, Depth, wrap_calls
from gradtight._torch.compiler import uncompiled


class _Thread(Depth):
    def __init__(self) -> None:
        self.watchers: list[Called] = []


_thread = _Thread()
_on_all_threads: list[Called] = []
traced: WeakSet[nn.Module] = WeakSet()
"""The modules with buffers that compiled functions call. Watchers are told once, with None for args and kwargs."""


@contextmanager
def watching(watcher: Called) -> Iterator[None]:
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
def watch_from_now_on(watcher: Called) -> None:
    _wrap_calls()
    _on_all_threads.append(watcher)


def begin_anew() -> None:
    """Count the next calls as outermost. Lightning runs a whole training step inside one call of its DDP wrapper."""
    _thread.inside = False


@cache
def _wrap_calls() -> None:
    original = nn.Module.__call__
    wrapper = wrap_calls(original, _thread, uncompiled(_tell, callees_too=True), traced=_tell_of_traced)
    nn.Module.__call__ = wraps(original)(wrapper)  # type: ignore[method-assign]


def _tell(network: nn.Module, args: Any, kwargs: Any) -> None:
    for watcher in (*_on_all_threads, *_thread.watchers):
        watcher(network, args, kwargs)


def _tell_of_traced(network: nn.Module) -> None:
    if next(network.buffers(), None) is not None:
        traced.add(network)
    _tell(network, None, None)
