"""The gradient and the figures of one call: a single loss, or one for each microbatch."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.autograd.backward import Gradients, gradients
from gradtight.training.autograd.graph import Graph
from gradtight.training.loss import AnyLoss, total, unpacked, value_of
from gradtight.training.replicas.layout import Layout
from gradtight.training.update.hosts import Host
from gradtight.training.update.window import add_into, multiply


class Figures(NamedTuple):
    loss: Tensor
    terms: dict[str, Tensor]
    metrics: dict[str, Tensor]


class _Part(NamedTuple):
    figures: Figures
    fraction: float
    counts: dict[str, float]


class _Piece(NamedTuple):
    """One backward, and the sum that its gradient goes into."""

    loss: Tensor
    graph: Graph
    sums: Gradients


_AS_IT_IS = nullcontext()


class Tally:
    """Sums the parts' gradients, each times `factor` and its fraction of the batch.

    A term with a count of its own needs the total count, which is not known until the last part of the last rank.
    Its gradient is therefore summed apart, at the cost of one more backward.
    """

    def __init__(self, host: Host, layout: Layout, factor: float) -> None:
        self._host, self.layout, self._factor = host, layout, factor
        self._parts: list[_Part] = []
        self._sum: Gradients = {}
        self._counted: dict[str, Gradients] = {}
        self._units: dict[str, float] = {}  # a term's first count: dividing by it keeps fp16 in range
        self._reached = False

    def add(self, loss: AnyLoss, fraction: float = 1, *, retain_graph: bool = False) -> None:
        """Take one part's gradient."""
        if not torch.is_grad_enabled():  # the terms have their graph already, and their sum needs one
            with torch.enable_grad():
                self.add(loss, fraction, retain_graph=retain_graph)
            return
        terms, metrics, given_counts = unpacked(loss, self._host.owner)
        whole, counts = total(terms.values()), {}
        if given_counts and (fraction != 1 or self.layout.team.size > 1):
            counts = {name: float(count) for name, count in given_counts.items()}
            pieces = self._pieces(terms, counts, fraction)
        else:
            pieces = [self._piece(whole, fraction, self._sum)]
        with self.layout.unreduced([piece.graph for piece in pieces]) if self.layout.has_wrappers else _AS_IT_IS:
            for piece in pieces:
                self._differentiate(piece, retain_graph or piece is not pieces[-1])
        self._parts.append(_Part(_figures_of(whole, terms, metrics), fraction, counts))

    def gradients(self, share: float) -> tuple[Gradients, float]:
        """This rank's part of a mean in which it counts for `share`, and the ranks' mean share."""
        team = self.layout.team
        if team.size == 1 and not self._counted:
            if not self._reached:
                raise _unreached(self._host.owner)
            return (self._sum if share else {}), share
        reached, shares, all_counts = zip(*team.exchange((self._reached, share, self._total_counts())), strict=True)
        if not any(reached):
            raise _unreached(self._host.owner)
        mean_share = sum(shares) / team.size
        grads = multiply(self._sum, share / mean_share) if share else {}
        for name, sums in self._counted.items():
            mean_count = sum(each.get(name, 0) for each in all_counts) / team.size
            add_into(grads, multiply(sums, self._units[name] / mean_count))
        return grads, mean_share

    def figures(self) -> Figures:
        if len(self._parts) == 1:
            return self._parts[0].figures
        terms = _means([(part.figures.terms, part.fraction, part.counts) for part in self._parts])
        metrics = _means([(part.figures.metrics, part.fraction, {}) for part in self._parts])
        return Figures(total(terms.values()), terms, metrics)

    def loss_over_ranks(self, share: float) -> Tensor:
        """The loss of the joined batch, for an optimizer whose every rank must make the same decisions by it."""
        figures = self.figures()
        if self.layout.team.size == 1:
            return figures.loss
        terms = {name: term.cpu() for name, term in figures.terms.items()}
        return total(_means(self.layout.team.exchange((terms, share, self._total_counts()))).values())

    def _total_counts(self) -> dict[str, float]:
        names = {name for part in self._parts for name in part.counts}
        return {name: sum(part.counts.get(name, 0) for part in self._parts) for name in names}

    def _piece(self, loss: Tensor, weight: float, sums: Gradients) -> _Piece:
        if (weight := weight * self._factor) != 1:
            loss = loss * weight
        return _Piece(loss, Graph([loss]), sums)

    def _pieces(self, terms: dict[str, Tensor], counts: dict[str, float], fraction: float) -> list[_Piece]:
        pieces = []
        for name, count in counts.items():
            if count:
                unit = self._units.setdefault(name, count)
                pieces.append(self._piece(terms[name], count / unit, self._counted.setdefault(name, {})))
            else:  # a mean over nothing is NaN. Its backward runs only to keep in step with FSDP2's other ranks.
                pieces.append(self._piece(terms[name], 1, {}))
        rest = [term for name, term in terms.items() if name not in counts]
        return [*pieces, self._piece(total(rest), fraction, self._sum)] if rest else pieces

    def _differentiate(self, piece: _Piece, retain_graph: bool) -> None:
        layout, host = self.layout, self._host
        found = gradients(piece.loss, piece.graph, layout.leaves(), host.backward, retain_graph, host.owner)
        if layout.is_sharded:
            found = layout.by_parameter(found)
        self._reached |= bool(found)
        add_into(piece.sums, found)


class Lone:
    """A loss that is a whole step. With nothing to sum, a Tally and a window would cost a small network 3% of it."""

    grads: Gradients
    figures: Figures

    def __init__(self, host: Host, layout: Layout) -> None:
        self._host, self._layout = host, layout

    def add(self, loss: AnyLoss, fraction: float = 1, *, retain_graph: bool = False) -> None:
        host = self._host
        terms, metrics, _ = unpacked(loss, host.owner)
        whole = total(terms.values())
        self.grads = gradients(whole, Graph([whole]), self._layout.leaves(), host.backward, retain_graph, host.owner)
        if not self.grads:
            raise _unreached(host.owner)
        self.figures = _figures_of(whole, terms, metrics)


def _figures_of(whole: Tensor, terms: dict[str, Tensor], metrics: dict[str, Tensor]) -> Figures:
    loss = value_of(whole)
    return Figures(loss, {name: loss if term is whole else value_of(term) for name, term in terms.items()}, metrics)


def _unreached(owner: str) -> GradtightError:
    return GradtightError(
        f"{owner}: this loss reaches none of its parameters. It may be another Updater's loss, or the way to them is "
        "cut by detach(), no_grad, or requires_grad=False. Hand over a loss computed from them, or None to skip."
    )


def _means(parts: Sequence[tuple[Mapping[str, Tensor], float, Mapping[str, float]]]) -> dict[str, Tensor]:
    """Each name's mean over the parts, by its count where it has one and by the part's fraction where not."""
    means = {}
    for name in dict.fromkeys(name for values, _, _ in parts for name in values):
        weighted = [(values[name], counts.get(name, fraction)) for values, fraction, counts in parts if name in values]
        whole = sum(weight for _, weight in weighted)
        shares = [value * (weight / whole) for value, weight in weighted if weight]
        means[name] = total(shares) if shares else torch.zeros_like(weighted[0][0])
    return means
