"""Adding what a close look at a graph has shown to its loss's tallies."""

import math
from dataclasses import replace

from gradtight.audit.events import GradientSample, GraphSummary, Term
from gradtight.audit.ledger.history import Loss, Repeat

_MOST_KEPT = 64
_MOST_ORPHANS = 8192
# The same value by another route differs by rounding in 32 bits.
_ROUNDING = 1e-5


def note_graph(loss: Loss, graph: GraphSummary, sketch: GradientSample | None) -> None:
    owned = {param for param in graph.reached if param.owners}
    loss.reached |= owned
    loss.unblocked |= owned.difference(*graph.flat.values())
    loss.order |= graph.order
    loss.on_both |= graph.on_both
    loss.scores |= graph.scores
    for opt, params in graph.after.items():
        loss.after.setdefault(opt, set()).update(params)
    if len(loss.solo) + len(loss.measuring) < _MOST_ORPHANS:
        loss.solo |= graph.solo
        loss.measuring |= graph.measuring
    loss.differentiated.update(param for param in graph.differentiated if param.owners)
    loss.first_layers.update(graph.first_layers)
    loss.meetings |= graph.meetings
    loss.shares |= graph.shares
    loss.on_data |= graph.on_data
    loss.tapped |= graph.tapped
    loss.made = graph.made or loss.made
    loss.work = graph.work
    for known, found in ((loss.cuts, graph.stops), (loss.flat, graph.flat)):
        for cut, params in found.items():
            if cut in known or len(known) < _MOST_KEPT:
                known.setdefault(cut, set()).update(param for param in params if param.owners)
    for stale in graph.stale:
        loss.stale.setdefault((stale.kind, stale.changed), Repeat(stale, loss.walked)).count += 1
    terms = {
        (term.site, cut, frozenset().union(*(param.owners for param in term.live))): term
        for term in graph.terms
        for cut in term.dead
    }
    for key, term in terms.items():
        if key in loss.terms or len(loss.terms) < _MOST_KEPT:
            repeat = loss.terms.setdefault(key, Repeat(term, loss.sums[term.site]))
            repeat.count += 1
            repeat.example = _with_steady_ratios(repeat.example, term)
    loss.sums.update(graph.sums | {term.site for term in graph.terms})
    if graph.scaled_penalty:
        loss.scaled_penalty = loss.scaled_penalty or Repeat(graph.scaled_penalty, loss.traced)
        loss.scaled_penalty.count += 1
    if sketch is not None:
        loss.measured = True
        loss.nonzero.update(*(param.owners for param, values in sketch.items() if values.any()))
    loss.walked += 1
    loss.traced += graph.traced


def _with_steady_ratios(first: Term, latest: Term) -> Term:
    """Keep those of a constant's ratios to the live terms that have been the same in every pass."""
    if not (first.ratios and latest.ratios):
        return first
    steady = (old for old in first.ratios if any(math.isclose(old, new, rel_tol=_ROUNDING) for new in latest.ratios))
    return replace(first, ratios=tuple(steady))
