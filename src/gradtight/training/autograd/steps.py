"""When each weight was last changed by an optimizer, on autograd's own clock."""

import weakref
from collections.abc import Callable, Iterable
from functools import cache
from threading import Thread, current_thread
from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from gradtight._torch.autograd import next_sequence_nr


class StepTime(NamedTuple):
    """When an optimizer stepped. Autograd numbers its nodes as it makes them, so a node below `time` is older."""

    owner: str
    time: int
    thread: Thread  # each has a clock of its own


_records: dict[int, "StepRecord"] = {}  # by their own ids
_plain: dict[int, "StepRecord"] = {}  # by the optimizer's id, for it may have no hash
_driven: set[int] = set()  # the ids of the optimizers that an Updater steps
_latest: dict[int, StepTime] = {}  # by the weight's id
_plain_steps = 0
stepping: set[int] = set()
"""The ids of the optimizers that an Updater is stepping just now. It notes that step itself."""


class StepRecord:
    """One optimizer's weights, and those that its latest step changed."""

    def __init__(self, owner: str, kept_by: object) -> None:
        self.owner = owner
        self.trained: Callable[[], Iterable[Tensor]] = tuple
        self.changed: set[int] = set()  # by id
        self._step: StepTime | None = None
        _records[id(self)] = self
        weakref.finalize(kept_by, self._forget)

    def note(self, changed: Iterable[Tensor]) -> None:
        self.changed, self._step = set(map(id, changed)), StepTime(self.owner, next_sequence_nr(), current_thread())
        _latest.update(dict.fromkeys(self.changed, self._step))

    def _forget(self) -> None:
        del _records[id(self)]
        for each in self.changed:
            if _latest.get(each) is self._step:
                _latest.pop(each, None)


@cache
def watch_plain_optimizers() -> int:
    """From now on, note every optimizer's steps, for a loop that is only half ported. Gives the hook's id."""
    return register_optimizer_step_post_hook(_note_plain).id


def note_driven(optimizer: object) -> None:
    """An Updater steps this optimizer."""
    _driven.add(id(optimizer))
    weakref.finalize(optimizer, _driven.discard, id(optimizer))


def plain_steps() -> int:
    """How many steps the optimizers that have no Updater have taken."""
    return _plain_steps


def _note_plain(optimizer: Optimizer, *_: object) -> None:
    global _plain_steps
    if torch.compiler.is_compiling() or id(optimizer) in stepping:
        return
    inner = getattr(optimizer, "optimizer", optimizer)  # a framework's wrapper may be an Optimizer itself
    if id(optimizer) not in _driven and id(inner) not in _driven:
        _plain_steps += 1
    if id(optimizer) not in _plain:
        _plain[id(optimizer)] = StepRecord(f"the optimizer {type(optimizer).__name__}", kept_by=optimizer)
        weakref.finalize(optimizer, _plain.pop, id(optimizer))
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    _plain[id(optimizer)].note(each for each in parameters if each.grad is not None)


def stepped_since(time: float, weights: Iterable[Tensor]) -> dict[Tensor, StepTime]:
    """Those of the weights that were stepped after the node with this number was made."""
    thread = current_thread()
    return {
        weight: step
        for weight in weights
        if (step := _latest.get(id(weight))) is not None and step.time > time and step.thread is thread
    }


def every_trained_leaf() -> set[Tensor]:
    records = list(_records.copy().values())  # a finalizer may run at any moment
    return {leaf for record in records for leaf in record.trained()}
