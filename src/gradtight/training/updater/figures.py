"""The values that a call reports, weighted over its microbatches as their gradients are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gradtight.training.updater.groups import MEANS, ROWS, SUMS, Groups
from gradtight.training.updater.loss import total
from gradtight.training.updater.pools import Counts, share_of


class Share(NamedTuple):
    """One group's part of one term, in one microbatch."""

    term: str
    key: str
    value: Tensor
    elements: float  # the count of its mean
    fraction: float


def shares_of(values: Mapping[str, Tensor], groups: Groups, fraction: float) -> list[Share]:
    """A graph keeps the value of a cross-entropy but not of a sum, so the rest of a term may be of several groups."""
    shares = []
    for name, value in values.items():
        members = groups.of_term(name)
        rest, unknown = value, []
        for key, reductions in members.items():
            known = [each.value() for each in reductions] if len(members) > 1 else [None]
            if parts := [each for each in known if each is not None and all(part is not None for part in known)]:
                shares.append(Share(name, key, total(parts), groups.by_key[key].count, fraction))
                rest = rest - shares[-1].value
            else:
                unknown.append(key)
        key = unknown[0] if len(unknown) == 1 else MEANS
        is_lost = len(members) > 1 and any(each in groups.counts and not groups.by_key[each].count for each in members)
        count = groups.by_key[key].count if key in groups.by_key else 0
        # One mean over nothing makes the whole term NaN, and the rest of it is then taken from the other parts.
        shares.append(Share(name, "" if is_lost and not rest.isfinite() else key, rest, count, fraction))
    return shares


def mean_terms(shares: Sequence[Share], counts: Mapping[str, Counts]) -> dict[str, Tensor]:
    """The fractions of the shares' microbatches add up to 1."""
    lost: dict[str, float] = {}
    for share in shares:
        lost[share.term] = lost.get(share.term, 0) + share.fraction * (not share.key)
    values: dict[str, list[Tensor]] = {}
    for share in shares:
        weight = _weight(share, counts, lost[share.term])
        values.setdefault(share.term, []).append(share.value * weight if weight else torch.zeros_like(share.value))
    return {name: total(each) for name, each in values.items()}


def mean_metrics(parts: Sequence[tuple[Mapping[str, Tensor], float]]) -> dict[str, Tensor]:
    """Each metric's mean over the parts that have it."""
    means = {}
    for name in dict.fromkeys(name for values, _ in parts for name in values):
        weighted = [(values[name], fraction) for values, fraction in parts if name in values]
        whole = sum(weight for _, weight in weighted)
        shares = [value * (weight / whole) for value, weight in weighted if weight]
        means[name] = total(shares) if shares else torch.zeros_like(weighted[0][0])
    return means


def _weight(share: Share, counts: Mapping[str, Counts], lost: float) -> float:
    if share.key == SUMS:
        return 1
    if share.key in (MEANS, ROWS):
        return share.fraction / (1 - lost) if lost < 1 else 0
    if not share.key or not share.elements:
        return 0
    return share.elements * share_of(counts[share.key], 1) / counts[share.key].total()
