"""What is in `.grad` now: which losses put it there, and who has used it."""

from collections import defaultdict
from dataclasses import dataclass

from gradtight.audit.events import GradientSample, Opts, Param, Params
from gradtight.audit.ledger.history import LossHistory, Record


@dataclass(eq=False, slots=True)
class Contribution(Record):
    """Gradient from one loss, or else assigned by hand, on parameters that all have the same owners.

    State that a rule attaches must be hashable: unused contributions are added up only where it is equal.
    """

    loss: LossHistory | None
    params: Params
    owners: Opts
    sample: GradientSample | None = None
    count: int = 1
    """The backward passes that it sums."""
    used_by: Opts = frozenset()
    read: bool = False
    non_finite: bool = False
    """Then it is right to throw it away."""
    latest: bool = True
    """No backward has come since."""

    def kind(self) -> object:
        if self.used_by:
            return self.loss, self.owners, self.used_by
        return self.loss, self.owners, self.read, *self.states.values()

    def absorb(self, other: "Contribution") -> None:
        self.params |= other.params
        self.count += other.count
        self.non_finite |= other.non_finite
        self.latest |= other.latest
        if self.sample is None or other.sample is None:
            self.sample = None
        else:
            self.sample = summed([self.sample, other.sample])


def consolidated(contributions: list[Contribution]) -> list[Contribution]:
    """Add up those of one kind, so that gradient which piles up for ever costs no memory."""
    kinds: dict[object, Contribution] = {}
    for contribution in contributions:
        known = kinds.setdefault(contribution.kind(), contribution)
        if known is not contribution:
            known.absorb(contribution)
    return list(kinds.values())


def by_owners(params: Params) -> dict[Opts, Params]:
    """The parameters of each set of owners, in the order in which those were made."""
    groups = {param.owners for param in params}
    if len(groups) == 1:
        return {groups.pop(): params}
    found: dict[Opts, list[Param]] = defaultdict(list)
    for param in params:
        found[param.owners].append(param)
    order = sorted(found, key=lambda owners: sorted(opt.number for opt in owners))
    return {owners: frozenset(found[owners]) for owners in order}


def summed(samples: list[GradientSample]) -> GradientSample:
    total: GradientSample = {}
    for sample in samples:
        for param, values in sample.items():
            total[param] = total[param] + values if param in total else values
    return total
