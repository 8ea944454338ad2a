"""Optimizer steps under `torch.compile`."""

from torch.compiler import is_dynamo_compiling
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradtight._torch.compiler import uncompiled
from gradtight.probe.hooks import Hooks


class CompiledSteps:
    """Notices a step that is compiled together with its hooks, and so is out of the probes' sight."""

    def __init__(self, hooks: Hooks) -> None:
        self.missed = False
        hooks.callback(register_optimizer_step_pre_hook(self._notice).remove)

    @uncompiled
    def _notice(self, *_: object) -> None:
        # The compiler repeats an assignment that it has traced whenever the graph runs.
        if is_dynamo_compiling():
            self.missed = True
