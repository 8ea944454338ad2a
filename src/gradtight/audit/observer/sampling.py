"""How closely to look. All of it counts backward passes, never time, so that a report can be repeated.

There are three levels. A close look traces the forward and walks the graph: at first, after anything new,
and now and then. Awake, every gradient is followed. Dozing, only the order of the calls is checked.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple


class _Looks(NamedTuple):
    """How many passes each kind of close look takes."""

    first: int
    after_news: int
    routine: int
    shortest_gap: int


_SMALL, _LARGE = _Looks(24, 16, 6, 0), _Looks(12, 8, 4, 400)
# A graph of more nodes than this makes tracing dear, and looks shorter.
_LARGE_GRAPH = 300
_GAP_GROWTH, _LONGEST_GAP = 6, 2000
# The first look lasts for this many steps at least, unless a window of accumulation is very long.
_FIRST_STEPS, _LONGEST_FIRST = 3, 200
_AWAKE_AFTER_NEWS = 100
# A pair of calls is followed this often before it can be dozed through, however rarely it comes.
_FAMILIAR = 8
_MOST_PAIRS = 10_000
# A program in which something is always new, such as an optimizer for each sample, must still run fast.
_FREE_OF_CHARGE = 400
_LARGEST_SHARE = 0.1


class Attention:
    def __init__(self, woken: Callable[[], object]) -> None:
        self.passes = 0
        self.close_passes = 0
        self.close = True
        self.dozing = False
        self.restless = False
        """Set where faults hide in values and not in the order of calls, as under a loss scaler."""
        self._woken = woken
        self._looks = _SMALL
        self._steps = 0
        self._last_news = 0
        self._routine_until = 0
        self._awake_until = _AWAKE_AFTER_NEWS
        self._last: Hashable = None
        self._pairs: Counter[Hashable] = Counter()

    @property
    def _close_until(self) -> int:
        return max(self._looks.first, self._last_news + self._looks.after_news, self._routine_until)

    def skips(self, call: Hashable) -> bool:
        """Take note of a call, and say whether it can go unexamined."""
        pair, self._last = (self._last, call), call
        seen = self._pairs[pair]
        if seen < _FAMILIAR:
            if seen or len(self._pairs) < _MOST_PAIRS:
                self._pairs[pair] += 1
            if not seen or self.dozing:
                self.news()
        return self.dozing

    def count(self) -> None:
        """A backward has ended."""
        self.close_passes += self.close
        self.passes += 1
        self.close = self.passes < self._close_until or (self._steps < _FIRST_STEPS and self.passes < _LONGEST_FIRST)

    def walked(self, nodes: int) -> None:
        if nodes > _LARGE_GRAPH:
            self._looks = _LARGE

    def rest(self) -> None:
        """A step has ended, which is where dozing may begin or end."""
        self._steps += 1
        until = self._close_until
        if self.passes >= until + min(max(_GAP_GROWTH * until, self._looks.shortest_gap), _LONGEST_GAP):
            self._routine_until, self.close = self.passes + self._looks.routine, True
            self.wake()
        self.dozing = self.passes >= self._awake_until and not (self.close or self.restless)

    def news(self) -> None:
        self._awake_until = self.passes + _AWAKE_AFTER_NEWS
        self.wake()
        if self.close_passes < _FREE_OF_CHARGE + _LARGEST_SHARE * self.passes:
            self._last_news, self.close = self.passes, True

    def wake(self) -> None:
        if self.dozing:
            self.dozing = False
            self._woken()
