"""Optimizer steps under `torch.compile`."""

from torch.compiler import is_dynamo_compiling
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradtight.probe.hooks import Hooks, uncompiled


class CompiledSteps:
    """Brings a compiled step into the probes' sight if that changes no graph, and otherwise notices it."""

    def __init__(self, hooks: Hooks) -> None:
        self.missed = False
        # torch's own optimizers break the graph on both sides of their update. The frame that calls their
        # hooks then holds no operation, so it can run as plain Python. All optimizers share its code.
        uncompiled(Optimizer.profile_hook_step(len))
        hooks.callback(register_optimizer_step_pre_hook(self._notice).remove)

    @uncompiled
    def _notice(self, *_: object) -> None:
        # The compiler repeats an assignment that it has traced whenever the graph runs.
        if is_dynamo_compiling():
            self.missed = True
