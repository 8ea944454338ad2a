"""Refusing a tensor that a loss takes from elsewhere than its arguments, where it would give a wrong gradient."""

import weakref

from torch import Tensor

from gradtight._torch.autograd import next_sequence_nr
from gradtight._torch.pytree import tensors_in
from gradtight.errors import GradtightError
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import has_layers_from
from gradtight.training.updater.loss import AnyLoss, unpacked
from gradtight.training.updater.updater import Updater

Place = tuple[str, int]  # a phase, and a microbatch


class CachedTensorGuard:
    """For one batch. Such a tensor is known by when its graph was made, so one without a graph goes unnoticed."""

    def __init__(self, has_microbatches: bool) -> None:
        self._began = next_sequence_nr() if has_microbatches else None
        self._frozen: dict[Updater, dict[str, range]] = {}
        # With no callback, for Python drops a KeyboardInterrupt that strikes in one.
        self._cut: list[tuple[weakref.ref[Tensor], Place]] = []

    def check_outputs(self, loss: AnyLoss, updater: Updater, place: Place, trains_forward: bool) -> None:
        """Refuse what an earlier loss made of the forward's outputs, which it was given without their graph."""
        if not self._cut or (self._began is None and not trains_forward):
            return
        if not (alive := {cut: given for ref, given in self._cut if (cut := ref()) is not None}):
            self._cut.clear()
            return
        for leaf in Graph(unpacked(loss, updater.owner)[0].values()).leaves:
            if (given := alive.get(leaf, place)) != place and (trains_forward or given[1] != place[1]):
                raise GradtightError(
                    f"{updater.owner}: its loss uses a tensor that the loss of phase {given[0]!r} kept, which has no "
                    "graph into the forward or is another microbatch's. Compute it here or in the forward."
                )

    def note_cut(self, outputs: object, place: Place) -> None:
        """This phase was given these outputs for this part, cut from their graph. They are held weakly."""
        for each in tensors_in(outputs):
            if each.requires_grad and each.is_leaf:
                self._cut.append((weakref.ref(each), place))

    def note_frozen(self, updater: Updater, phase: str, since: int) -> None:
        """The loss of this phase has just been computed with that Updater's parameters frozen."""
        self._frozen.setdefault(updater, {})[phase] = range(since, next_sequence_nr())

    def check(self, loss: AnyLoss, updater: Updater, part_began: int) -> None:
        if self._began is None and updater not in self._frozen:
            return
        graph = Graph(unpacked(loss, updater.owner)[0].values())
        if self._began is not None and has_layers_from(graph, range(self._began, part_began)):
            raise GradtightError(
                f"{updater.owner}: its loss uses a tensor that was computed for another microbatch, and kept on a "
                "module, by a hook or in a variable. Return it from the Engine's forward, or compute it in this loss."
            )
        for phase, times in self._frozen.get(updater, {}).items():
            if has_layers_from(graph, times):
                raise GradtightError(
                    f"{updater.owner}: its loss uses a tensor that phase {phase!r} computed while its parameters were "
                    "frozen. Compute it in this loss or in the Engine's forward; detach it if it is not to train them."
                )
