"""Knowing a Python number again after it has left torch and been computed with.

A float cannot be marked, and a subclass would change what the program pickles and prints. So a number that enters an
operation is held to come from one that left torch if it is that very object, or if the two move together from pass to
pass, exactly, by one of a few laws. Numbers that have nothing to do with each other do not, at any weight.
"""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Generic, TypeVar

from gradtight.probe.sites import call_site

T = TypeVar("T")

_MOST_NUMBERS = 32
_MOST_USES = 4096
# Python computes in 64 bits. What comes from torch moves in steps of 1e-7 or more, so a law that holds to 1e-12 is no
# accident. Differences of close numbers lose digits, and get more room.
_EXACT, _EXACT_DIFFERENCE = 1e-12, 1e-7


@dataclass
class _Use:
    """One operand in the program, over the passes."""

    seen: list[tuple[float, dict[Hashable, float]]] = field(default_factory=list)
    """Its last three values, each with the numbers that had left torch by then."""
    source: Hashable = None


class Numbers(Generic[T]):
    def __init__(self) -> None:
        self.known: dict[Hashable, tuple[float, T]] = {}
        """The latest numbers to leave torch in this pass, each with what it carries."""
        self._uses: dict[Hashable, _Use] = {}
        self._counts: Counter[Hashable] = Counter()

    def key(self, place: Hashable) -> Hashable:
        """One line may make several numbers. They are told apart by their order in the pass."""
        self._counts[place] += 1
        return place, self._counts[place]

    def left(self, key: Hashable, value: float, carried: T) -> None:
        self.known.pop(key, None)
        self.known[key] = value, carried
        if len(self.known) > _MOST_NUMBERS:
            del self.known[next(iter(self.known))]

    def carried_by(self, value: float) -> T | None:
        """What the number that this one was computed from carries."""
        key = self.key(call_site())
        if key not in self._uses and len(self._uses) >= _MOST_USES:
            self._uses.clear()
        use = self._uses.setdefault(key, _Use())
        if use.source is None and not (use.seen and use.seen[-1][0] == value):
            use.seen = [*use.seen[-2:], (value, {key: known for key, (known, _) in self.known.items()})]
            use.source = _source(use)
        return self.known[use.source][1] if use.source in self.known else None

    def end_pass(self) -> None:
        self.known.clear()
        self._counts.clear()


def _source(use: _Use) -> Hashable:
    value, latest = use.seen[-1]
    for key in reversed(latest):
        points = [(known[key], y) for y, known in use.seen if key in known]
        if latest[key] is value or _move_together(points):
            return key
    return None


def _move_together(points: list[tuple[float, float]]) -> bool:
    """Whether y is `w * x`, `w * x + b`, `w * x**p`, or x times a weight annealed by equal steps or a fixed factor."""
    if len(points) < 2 or any(x == before for (before, _), (x, _) in pairwise(points)):
        return False
    weights = [y / x for x, y in points if x]
    if len(weights) > 1 and _same(weights[-2], weights[-1], _EXACT):
        return True
    logarithms = [(math.log(abs(x)), math.log(abs(y))) for x, y in points if x and y]
    if _on_a_line(points) or _on_a_line(logarithms):
        return True
    if len(weights) < 3:
        return False
    first, second, third = weights
    return _same(second - first, third - second, _EXACT_DIFFERENCE) or _same(first * third, second * second, _EXACT)


def _on_a_line(points: list[tuple[float, float]]) -> bool:
    slopes = [(y - y0) / (x - x0) for (x0, y0), (x, y) in pairwise(points) if x != x0]
    return len(slopes) > 1 and _same(slopes[0], slopes[1], _EXACT_DIFFERENCE)


def _same(a: float, b: float, tolerance: float) -> bool:
    return 0 < abs(a) < math.inf and math.isclose(a, b, rel_tol=tolerance)
