"""When each optimizer last changed its weights, on autograd's own clock."""

import weakref
from collections.abc import Callable, Iterable
from functools import cache
from threading import Thread, current_thread

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

now = torch.autograd._get_sequence_nr  # the number of the next node; no public name

_records: list["StepRecord"] = []
_plain: dict[int, "StepRecord"] = {}  # by the optimizer's id, for it may have no hash


class StepRecord:
    """One optimizer's latest step. Autograd numbers its nodes as it makes them, so a node below `time` is older."""

    def __init__(self, owner: str, kept_by: object) -> None:
        self.owner = owner
        self.trained: Callable[[], Iterable[Tensor]] = tuple
        self.changed: set[int] = set()  # by id
        self.time = 0
        self.thread: Thread | None = None  # each has a clock of its own
        _records.append(self)
        weakref.finalize(kept_by, _records.remove, self)

    def note(self, changed: Iterable[Tensor]) -> None:
        self.changed, self.time, self.thread = set(map(id, changed)), now(), current_thread()


@cache
def watch_plain_optimizers() -> int:
    """From now on, note every optimizer's steps, for a loop that is only half ported. Gives the hook's id."""
    return register_optimizer_step_post_hook(_note_plain).id


def _note_plain(optimizer: Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling():
        return
    if id(optimizer) not in _plain:
        _plain[id(optimizer)] = StepRecord(f"the optimizer {type(optimizer).__name__}", kept_by=optimizer)
        weakref.finalize(optimizer, _plain.pop, id(optimizer))
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    _plain[id(optimizer)].note(each for each in parameters if each.grad is not None)


def steps_since(time: float) -> list[StepRecord]:
    """The steps taken after the node with this number was made."""
    records = _records.copy()  # a finalizer may run at any moment
    return [record for record in records if record.time > time and record.thread is current_thread()]


def every_trained_leaf() -> set[Tensor]:
    return {leaf for record in _records.copy() for leaf in record.trained()}
