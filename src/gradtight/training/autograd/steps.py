"""When each Updater last changed its weights, on autograd's own clock."""

import weakref
from collections.abc import Callable, Iterable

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
        _records.append(self)
        weakref.finalize(kept_by, _records.remove, self)

    def note(self, changed: list[Tensor]) -> None:
        self.changed = set(map(id, changed))
        self.time = torch.autograd._get_sequence_nr()  # no public name
        # A fused optimizer leaves the versions as they were, which blinds torch's own check for stale graphs.
        torch.autograd.graph.increment_version(changed)


def steps_since(time: float) -> list[StepRecord]:
    """The steps taken after the node with this number was made."""
    return [record for record in _records.copy() if record.time > time]  # a finalizer may run at any moment


def every_trained_leaf() -> set[Tensor]:
    return {leaf for record in _records.copy() for leaf in record.trained()}
