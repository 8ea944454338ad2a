"""When each Updater last changed its weights, on autograd's own clock."""

import weakref
from collections.abc import Callable, Iterable
from threading import Thread, current_thread

import torch
from torch import Tensor

_records: list["StepRecord"] = []


class StepRecord:
    """One Updater's latest step. Autograd numbers its nodes as it makes them, so a node below `time` is older."""

    def __init__(self, owner: str, kept_by: object) -> None:
        self.owner = owner
        self.trained: Callable[[], Iterable[Tensor]] = tuple
        self.changed: set[int] = set()  # by id
        self.time = 0
        self.thread: Thread | None = None  # each has a clock of its own
        _records.append(self)
        weakref.finalize(kept_by, _records.remove, self)

    def note(self, changed: list[Tensor]) -> None:
        self.changed = set(map(id, changed))
        self.time = torch.autograd._get_sequence_nr()  # no public name
        self.thread = current_thread()
        # A fused optimizer leaves the versions as they were, which blinds torch's own check for stale graphs.
        torch.autograd.graph.increment_version(changed)


def steps_since(time: float) -> list[StepRecord]:
    """The steps taken after the node with this number was made."""
    records = _records.copy()  # a finalizer may run at any moment
    return [record for record in records if record.time > time and record.thread is current_thread()]


def every_trained_leaf() -> set[Tensor]:
    return {leaf for record in _records.copy() for leaf in record.trained()}
