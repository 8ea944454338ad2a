"""Sorting the summands of one loss into groups that are weighted alike. Each group takes one backward."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from gradtight.training.autograd import nodes
from gradtight.training.autograd.reductions import Reduction, Slot, reductions_in
from gradtight.training.updater.pools import Counts

# Any other group's key is that of a pool.
MEANS, SUMS, ROWS = "means", "sums", "rows"

MOST_POOLS = 8  # of one term. Each costs a backward and a copy of the gradient; more come from a loop over time steps.
_SMOOTHING_DEPTH = 5  # nodes between the sum of label smoothing and the log-probabilities that it shares with its mean


class Context(NamedTuple):
    """What a loss is a part of."""

    weights: Collection[Tensor]
    weight: float | None  # the caller's own
    adds_sums: bool  # over microbatches or ranks. The calls of a window are averaged, as `loss / k` does.
    knows_size: bool  # the loss's share of its step is its number of samples
    is_a_ranks_share: bool  # of a step that has one loss on each rank


@dataclass
class Group:
    members: dict[str, list[Reduction]] = field(default_factory=dict)  # by term
    count: float = 0


class Groups:
    """`counts` has this loss's entry for each pool, even one whose gradient is among the ordinary means."""

    def __init__(self, terms: Mapping[str, Tensor], given: Mapping[str, Any], context: Context | None) -> None:
        """Without a context the loss is a whole step, and all of it is one group."""
        self.by_key: dict[str, Group] = {}
        self.counts: dict[str, Counts] = {}
        self.doubtful: list[str] = []
        if context is None:
            self.by_key[MEANS] = Group({name: [] for name in terms})
            return
        self._context = context
        for name, term in terms.items():
            if name in given:
                count = float(given[name])
                self._join(f"{name}/given", name, [], count)
                self.counts[f"{name}/given"] = Counts(name, parts=[(count, 1)], is_masked=True)
            else:
                self._sort(name, reductions_in(term, context.weights))
        if not context.knows_size and context.weight is None:
            self._count_rows()

    def of_term(self, name: str) -> dict[str, list[Reduction]]:
        return {key: group.members[name] for key, group in self.by_key.items() if name in group.members}

    @contextmanager
    def only(self, key: str) -> Iterator[None]:
        """Inside, the backward of this group's terms passes over their summands in other groups."""
        with ExitStack() as hooks:
            for name in self.by_key[key].members:
                others = [each for other, members in self.of_term(name).items() if other != key for each in members]
                for node, index in (slot for each in others for slot in each.slots):
                    hooks.enter_context(node.register_hook(partial(_without, (node, index))))
            yield

    def _join(self, key: str, name: str, reductions: list[Reduction], count: float = 0) -> None:
        self.by_key.setdefault(key, Group(count=count)).members.setdefault(name, []).extend(reductions)

    def _sort(self, name: str, reductions: list[Reduction]) -> None:
        if not reductions:
            self._join(MEANS, name, [])
        counted: list[list[Reduction]] = []
        for each in reductions:
            if each.kind == "counted" and not each.is_of_one_sample():
                _place(each, counted)
            elif each.kind == "sum" and self._adds(each):
                self._join(SUMS, name, [each])
            else:
                self._join(MEANS, name, [each])
        for index, alike in enumerate(counted):
            self._pool(f"{name}/{index} of {len(counted)}", name, alike, len(counted))

    def _adds(self, reduction: Reduction) -> bool:
        return self._context.adds_sums and not self._is_overruled(reduction) and not reduction.is_of_one_sample()

    def _pool(self, key: str, name: str, alike: list[Reduction], siblings: int) -> None:
        first = alike[0]
        obstacle = first.obstacle or ("the number of such means in it" if siblings > MOST_POOLS else "")
        is_ceded = first.is_ordinary or self._is_overruled(first)
        if is_ceded:
            self.counts[key] = Counts(name, ceded=1)
        else:
            self.counts[key] = Counts(name, siblings, [(first.count, 1)], 0, first.is_masked, obstacle)
        if first.may_be_constant and not is_ceded:
            self.doubtful.append(key)
        self._join(MEANS if is_ceded or obstacle else key, name, alike, first.count)

    def _is_overruled(self, reduction: Reduction) -> bool:
        """The caller's own weight holds, unless it only says how many samples the batch has."""
        weight = self._context.weight
        return weight is not None and weight not in reduction.lengths()

    def _count_rows(self) -> None:
        """Weigh the ordinary means by their number of samples: over ranks, and beside a mean with a count."""
        means = self.by_key.get(MEANS)
        pooled = [group for key, group in self.by_key.items() if key != MEANS]
        if means is None:
            return
        lengths = {
            n for group in pooled for members in group.members.values() for each in members for n in each.lengths()
        }
        rows = [each.shape[0] for members in means.members.values() for each in members if each.shape]
        if self._context.is_a_ranks_share and len(set(rows)) == 1:
            lengths.update(rows)
        if count := next((each for each in rows if each in lengths), None):
            self.by_key[ROWS] = Group(self.by_key.pop(MEANS).members, count)
            self.counts[ROWS] = Counts(ROWS, parts=[(count, 1)])


def _place(reduction: Reduction, counted: list[list[Reduction]]) -> None:
    """Beside a mean whose count is the same in every part, if there is one."""
    for alike in counted:
        first = alike[0]
        if (first.count, first.obstacle) == (reduction.count, reduction.obstacle) and _share_a_count(first, reduction):
            alike.append(reduction)
            return
    counted.append([reduction])


def _share_a_count(first: Reduction, second: Reduction) -> bool:
    if first.node is second.node:
        return not first.obstacle
    names = [nodes.operation(each.node) for each in (first, second)]
    if all(name.startswith("NllLoss") for name in names):
        labels = [each.node._saved_target for each in (first, second)]
        are_weighted = any(each.node._saved_weight is not None for each in (first, second))
        ignore_alike = first.node._saved_ignore_index == second.node._saved_ignore_index
        return labels[0].is_set_to(labels[1]) and ignore_alike and not are_weighted
    if names[0].startswith("NllLoss") and names[1] == "Sum":  # cross_entropy with label smoothing
        below = set(nodes.trunk(second.node, _SMOOTHING_DEPTH))
        return any(nodes.operation(each) == "LogSoftmax" and each in below for each in nodes.trunk(first.node, 2))
    return False


def _without(slot: Slot, grads: tuple[Tensor | None, ...], _: object) -> tuple[Tensor | None, ...]:
    # None and not zero, for a mean over nothing would turn a zero into NaN.
    return tuple(None if index == slot[1] else grad for index, grad in enumerate(grads))
