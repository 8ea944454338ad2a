"""Optimizer steps that the program captures in a CUDA graph, and that then run without any Python."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.cuda import CUDAGraph
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from gradtight._torch.autograd import is_capturing
from gradtight._torch.compiler import uncompiled
from gradtight.probe.hooks import Hooks
from gradtight.probe.steps import innermost, parameters_of


class ReplayedSteps:
    """Calls `replaying(optimizers)` ahead of each replay of a graph with steps, and what that returns behind it."""

    def __init__(self, hooks: Hooks, replaying: Callable[[list[Optimizer]], Callable[[], object]]) -> None:
        self.missed = False
        """A graph moved a parameter twice, and the weights in between cannot be read."""
        self._replaying = replaying
        self._capturing: list[Optimizer] = []
        self._graphs = WeakIdKeyDictionary()
        hooks.callback(register_optimizer_step_pre_hook(self._notice).remove)
        capture_end = CUDAGraph.capture_end

        # Not through `Hooks.around`, which keeps out of a capture.
        def captured(graph: CUDAGraph) -> None:
            self._graphs[graph], self._capturing = self._capturing, []
            capture_end(graph)

        hooks.replace(CUDAGraph, "capture_end", captured)
        hooks.around(CUDAGraph, "replay", self._before, lambda replayed, _, error: error or replayed())

    @uncompiled
    def _notice(self, optimizer: Optimizer, *_: Any) -> None:
        if not is_dynamo_compiling() and is_capturing() and innermost(optimizer) is optimizer:
            self._capturing.append(optimizer)

    def _before(self, graph: CUDAGraph) -> Callable[[], object] | None:
        optimizers = self._graphs.get(graph, [])
        moved = [id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)]
        if len(set(moved)) < len(moved):
            self.missed = True
            return None
        return self._replaying(optimizers) if optimizers else None
