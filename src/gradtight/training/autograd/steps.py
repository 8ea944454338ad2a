"""When each Updater last changed its weights, on autograd's own clock."""

from collections.abc import Callable, Iterable
from weakref import WeakSet

import torch
from torch import Tensor

_records: WeakSet["StepRecord"] = WeakSet()


class StepRecord:
    """One Updater's latest step. Autograd numbers its nodes as it makes them, so a node below `time` is older."""

    def __init__(self, owner: str) -> None:
        self.owner = owner
        self.trained: Callable[[], Iterable[Tensor]] = tuple
        self.changed: set[int] = set()  # by id
        self.time = 0
        _records.add(self)

    def note(self, changed: list[Tensor]) -> None:
        self.changed = set(map(id, changed))
        self.time = torch.autograd._get_sequence_nr()  # no public name
        # A fused optimizer leaves the versions as they were, which blinds torch's own check for stale graphs.
        torch.autograd.graph.increment_version(changed)


def steps_since(time: float) -> list[StepRecord]:
    """The steps taken after the node with this number was made, the latest first."""
    return sorted((record for record in _records if record.time > time), key=lambda record: -record.time)


def every_trained_leaf() -> set[Tensor]:
    return {leaf for record in _records for leaf in record.trained()}
