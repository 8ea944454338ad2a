"""Place a difference within its step: the random state, the module and the term. None of it changes a verdict."""

from collections import deque
from dataclasses import replace

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.detail.modules import first_module
from gradtight.diff.compare.detail.randomness import Randomness
from gradtight.diff.compare.detail.terms import Terms
from gradtight.diff.compare.pair import Pair
from gradtight.diff.format.steps import ZOOM_LEAD

# The stages that a forward or a backward can bring about.
ZOOMED_STAGES = ("input", "loss", "gradient")


class Detail:
    """Follows one pair of processes."""

    def __init__(self) -> None:
        self._randomness = Randomness()
        self._latest: deque[Pair] = deque(maxlen=ZOOM_LEAD + 1)

    def add(self, pair: Pair) -> None:
        self._randomness.add(pair)
        self._latest.append(pair)

    def of(self, first: Difference) -> Difference:
        """`first` is a difference in the step that was added last."""
        pair = self._latest[-1]
        if pair.pooled or first.stage not in ZOOMED_STAGES:
            return self._randomness.explain(first)
        if not (pair.a.step.zoom and pair.b.step.zoom):
            return self._randomness.explain(replace(first, needs_zoom=not pair.replayed))
        terms = Terms(pair)
        # An input may differ in a forward that only a later step uses.
        placed = first_module(list(self._latest), first, forward_agrees=terms.values_agree and first.stage != "input")
        in_forward = placed.module is not None and placed.side != "gradient"
        return self._randomness.explain(terms.explain(placed, in_forward))
