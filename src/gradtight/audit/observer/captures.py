"""The program's own CUDA graphs. No probe runs while one is captured, and no Python runs while it is replayed."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from gradtight._torch.autograd import RUN_BACKWARD
from gradtight._torch.compiler import uncompiled
from gradtight._torch.patching import Patch
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import call_site
from gradtight.probe.steps import inner_optimizers


class Captures:
    """A graph of a forward, or of a function with its derivative, is only a blind spot.

    A graph that writes `.grad` or steps leaves the rest of the loop without its sense: a step would seem to reuse its
    gradient, or a scheduler to run alone. Then `give_up` is called, and from there on only `stepped`, for each step.
    """

    def __init__(
        self,
        hooks: Hooks,
        beginning: Callable[[], object],
        give_up: Callable[[], object],
        stepped: Callable[[], object],
    ) -> None:
        self.gave_up = False
        self._hooks = hooks
        self._beginning = beginning
        self._give_up = give_up
        self._stepped = stepped
        self._place: str | None = None
        self._steps: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        # Of the running capture: its graph, the patch that sees its backward, and whether it has had one.
        self._graph: Any = None
        self._patch: Patch | None = None
        self._wrote_gradient = False
        kind = torch.cuda.CUDAGraph
        hooks.around(kind, "capture_begin", self._begin)
        hooks.replace(kind, "capture_end", self._ending(kind.capture_end))
        hooks.around(kind, "replay", self._steps.get, self._replayed)

    def unchecked(self) -> list[str]:
        if self.gave_up:
            return [f"all training after the CUDA graph capture at {self._place}: audit a run without it too"]
        return [f"the inside of CUDA graphs, as of the one captured at {self._place}"] if self._place else []

    def _begin(self, graph: Any, *_: Any, **__: Any) -> None:
        self._beginning()
        if self._place is None:
            self._hooks.callback(register_optimizer_step_post_hook(self._after_step).remove)
        if not self.gave_up:
            line = call_site().line
            self._place = f"{Path(line.file).name}:{line.number}"
        self._graph, self._steps[graph] = graph, 0
        if self._patch is None:
            self._patch = Patch(torch.autograd, RUN_BACKWARD, self._noting(getattr(torch.autograd, RUN_BACKWARD)))
            self._patch.switch(on=True)

    def _noting(self, run_backward: Callable[..., Any]) -> Callable[..., Any]:
        def noting(*args: Any, **kwargs: Any) -> Any:
            self._wrote_gradient |= bool(kwargs.get("accumulate_grad"))
            return run_backward(*args, **kwargs)

        return noting

    def _ending(self, capture_end: Callable[[Any], None]) -> Callable[[Any], None]:
        @wraps(capture_end)
        def ending(graph: Any) -> None:
            try:
                capture_end(graph)
            finally:
                self._hooks.run(self._end, graph)

        return ending

    def _end(self, graph: Any) -> None:
        patch, self._patch, self._graph = self._patch, None, None
        if patch:
            patch.switch(on=False)
        if self._wrote_gradient or self._steps.get(graph):
            self.gave_up = True
            self._give_up()

    @uncompiled
    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if is_dynamo_compiling() or any(inner_optimizers(optimizer)):
            return
        if self._graph is not None:
            self._steps[self._graph] += 1
        elif self.gave_up:
            self._hooks.run(self._stepped)

    def _replayed(self, steps: int, *_: object) -> None:
        for _step in range(steps):
            self._stepped()
