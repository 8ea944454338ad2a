"""Refusing a tensor that a loss takes from elsewhere than its arguments, where it would give a wrong gradient."""

from gradtight.errors import GradtightError
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import has_layers_from
from gradtight.training.autograd.steps import now
from gradtight.training.loss import AnyLoss, unpacked
from gradtight.training.update.core import Core


class Kept:
    """For one batch. Such a tensor is known by when its graph was made, so one without a graph goes unnoticed."""

    def __init__(self, has_microbatches: bool) -> None:
        self._began = now() if has_microbatches else None
        self._frozen: dict[Core, dict[str, range]] = {}

    def note_frozen(self, core: Core, phase: str, since: int) -> None:
        """The loss of this phase has just been computed with that Updater's parameters frozen."""
        self._frozen.setdefault(core, {})[phase] = range(since, now())

    def check(self, loss: AnyLoss, core: Core, part_began: int) -> None:
        if self._began is None and core not in self._frozen:
            return
        graph = Graph(unpacked(loss, core.owner)[0].values())
        if self._began is not None and has_layers_from(graph, range(self._began, part_began)):
            raise GradtightError(
                f"{core.owner}: its loss uses a tensor that was computed for another microbatch, and kept on a module, "
                "by a hook or in a variable. Return it from the Engine's forward, or compute it in this loss."
            )
        for phase, times in self._frozen.get(core, {}).items():
            if has_layers_from(graph, times):
                raise GradtightError(
                    f"{core.owner}: its loss uses a tensor that phase {phase!r} computed while its parameters were "
                    "frozen. Compute it in this loss or in the Engine's forward; detach it if it is not to train them."
                )
