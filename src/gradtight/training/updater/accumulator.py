"""The gradient and the figures of one call: a single loss, or one for each microbatch."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.autograd.backward import Gradients, explain, gradients
from gradtight.training.autograd.graph import Graph
from gradtight.training.distributed.parallel_plan import ParallelPlan
from gradtight.training.gradients import add_into, multiply
from gradtight.training.updater.adapters import Host
from gradtight.training.updater.figures import Figures, Share, figures_of, mean_metrics, mean_terms, shares_of
from gradtight.training.updater.groups import MEANS, SUMS, Context, Groups
from gradtight.training.updater.loss import AnyLoss, total, unpacked
from gradtight.training.updater.pools import Pool, Pools, joined, pour, settle

_AS_IT_IS = nullcontext()


class Tally:
    """Sums the parts' gradients, each over `accumulate` and times its fraction of the batch.

    A mean with a count of its own needs the total count, which is not known until the window's last call on the last
    rank. Its gradient is therefore summed apart, which takes one more backward if the loss has other summands.
    """

    def __init__(
        self, host: Host, layout: ParallelPlan, accumulate: int, weight: float | None, *, is_first: bool, is_sized: bool
    ) -> None:
        self._host, self.layout, self._accumulate, self._weight = host, layout, accumulate, weight
        self._is_first = is_first  # no step has been taken yet
        self._is_sized = is_sized  # the fractions and the rank's share are by number of samples, as an Engine's are
        self._parts: list[tuple[Figures, float]] = []
        self._shares: list[Share] = []
        self._means: Gradients = {}
        self._sums: Gradients = {}
        self._pools: Pools = {}
        self._doubtful: set[str] = set()
        self._reached = False

    def add(self, loss: AnyLoss, fraction: float = 1, *, retain_graph: bool = False) -> None:
        """Take one part's gradient."""
        if not torch.is_grad_enabled():  # the terms have their graph already, and their sum needs one
            with torch.enable_grad():
                self.add(loss, fraction, retain_graph=retain_graph)
            return
        terms, metrics, counts = unpacked(loss, self._host.owner)
        figures = figures_of(total(terms.values()), terms, metrics)
        groups = self._groups(terms, counts, fraction)
        if fraction != 1 or self.layout.group.size > 1:
            self._shares += shares_of(figures.terms, groups, fraction)
        found = self._differentiate(terms, groups, fraction, retain_graph)
        add_into(self._means, found.get(MEANS, {}))
        add_into(self._sums, found.get(SUMS, {}))
        for key, entry in groups.counts.items():
            # A mean over nothing is NaN. Its backward has run only to keep in step with FSDP2's other ranks.
            is_used = key in found and entry.total() > 0 and fraction > 0
            pool = Pool(entry.scaled(fraction), found[key], entry.total() / fraction) if is_used else None
            pour(self._pools, key, pool or Pool(entry.scaled(fraction)))
        self._doubtful.update(groups.doubtful)
        self._parts.append((figures, fraction))

    def gathered(self, share: float) -> tuple[Gradients, Pools, float]:
        """This rank's part of a mean in which it counts for `share`, and the ranks' mean share."""
        group = self.layout.group
        reached, shares = zip(*group.all_gather((self._reached, share)), strict=True)
        if not any(reached):
            raise _unreached(self._host.owner)
        self._refuse_constant_divisors()
        mean_share = sum(shares) / group.size
        if not share:
            return {}, {}, mean_share
        grads = multiply(self._means, share / mean_share)
        add_into(grads, multiply(self._sums, group.size))  # the ranks' gradients will be averaged
        pools = {
            key: Pool(pool.counts.scaled(share / mean_share), pool.grads, pool.unit)
            for key, pool in self._pools.items()
        }
        return grads, pools, mean_share

    def gradients(self, share: float) -> tuple[Gradients, float]:
        """The same, where this call is a whole step."""
        grads, pools, mean_share = self.gathered(share)
        return settle(grads, pools, 1, self.layout.group, self._host.owner), mean_share

    def figures(self) -> Figures:
        if len(self._parts) == 1:
            return self._parts[0][0]
        terms = mean_terms(self._shares, {key: pool.counts for key, pool in self._pools.items()})
        metrics = mean_metrics([(figures.metrics, fraction) for figures, fraction in self._parts])
        return Figures(total(terms.values()), terms, metrics)

    def loss_over_ranks(self, share: float) -> Tensor:
        """The loss of the joined batch, for an optimizer whose every rank must make the same decisions by it."""
        group = self.layout.group
        if group.size == 1:
            return self.figures().loss
        share /= sum(group.all_gather(share))
        mine = [each._replace(value=each.value.cpu(), fraction=each.fraction * share) for each in self._shares]
        counts = {key: pool.counts.scaled(share) for key, pool in self._pools.items()}
        all_shares, all_counts = zip(*group.all_gather((mine, counts)), strict=True)
        return total(mean_terms([each for rank in all_shares for each in rank], joined(all_counts)).values())

    def _groups(self, terms: dict[str, Tensor], counts: Mapping[str, Any], fraction: float) -> Groups:
        is_divided = fraction != 1 or self.layout.group.size > 1
        if not is_divided and self._accumulate == 1:
            return Groups(terms, {}, None)
        is_step = self._accumulate == 1
        context = Context(self.layout.leaves(), self._weight, is_divided, self._is_sized and is_step, is_step)
        try:
            return Groups(terms, counts, context)
        except RuntimeError as error:
            if explained := explain(error, Graph(terms.values()), self._host.owner):
                raise explained from error
            raise

    def _differentiate(
        self, terms: dict[str, Tensor], groups: Groups, fraction: float, retain_graph: bool
    ) -> dict[str, Gradients]:
        """Each group's gradient."""
        layout, host = self.layout, self._host
        losses = {}
        for key, group in groups.by_key.items():
            loss = total(terms[name] for name in group.members)
            weight = (1 if key == SUMS else fraction) * (1 / self._accumulate)
            losses[key] = loss if weight == 1 else loss * weight
        graphs = [Graph([loss]) for loss in losses.values()]
        found = {}
        with layout.unreduced(graphs) if layout.has_wrappers else _AS_IT_IS:
            for (key, loss), graph in zip(losses.items(), graphs, strict=True):
                retain = retain_graph or graph is not graphs[-1]
                with groups.only(key) if len(graphs) > 1 else _AS_IT_IS:
                    grads = gradients(loss, graph, layout.leaves(), host.backward, retain, host.owner)
                found[key] = layout.by_parameter(grads) if layout.is_sharded else grads
                self._reached |= bool(grads)
        return found

    def _refuse_constant_divisors(self) -> None:
        """Only before the first step: later, microbatches that have one count by chance would end a sound run."""
        if not self._is_first or len(self._parts) == 1:
            return
        for key in self._doubtful:
            counts = self._pools[key].counts
            if len(divisors := {count for count, _ in counts.parts}) == 1:
                raise GradtightError(
                    f"{self._host.owner}: the term {counts.term!r} scales a sum by 1/{divisors.pop():g} in every "
                    "microbatch, which may be a constant or a count. For a constant, multiply before the sum: "
                    "(c * x).sum(). For a count, take a mean, or give it: "
                    f"gt.Loss(terms, counts={{{counts.term!r}: n}})."
                )


class Lone:
    """A loss that is a whole step. With nothing to sum, a Tally and a window would cost a small network 3% of it."""

    grads: Gradients
    figures: Figures

    def __init__(self, host: Host, layout: ParallelPlan) -> None:
        self._host, self._layout = host, layout

    def add(self, loss: AnyLoss, fraction: float = 1, *, retain_graph: bool = False) -> None:
        host = self._host
        terms, metrics, _ = unpacked(loss, host.owner)
        whole = total(terms.values())
        self.grads = gradients(whole, Graph([whole]), self._layout.leaves(), host.backward, retain_graph, host.owner)
        if not self.grads:
            raise _unreached(host.owner)
        self.figures = figures_of(whole, terms, metrics)


def _unreached(owner: str) -> GradtightError:
    return GradtightError(
        f"{owner}: this loss reaches none of its parameters. It may be another Updater's loss, or the way to them is "
        "cut by detach(), no_grad, or requires_grad=False. Hand over a loss computed from them, or None to skip."
    )
