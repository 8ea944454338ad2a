"""Whether the random generators were apart when a step began, and since when."""

from dataclasses import replace

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Pair
from gradtight.diff.format.steps import RandomState

NAMES = {"torch": "torch's", "cuda": "torch's CUDA", "numpy": "NumPy's", "python": "Python's"}


class Randomness:
    def __init__(self) -> None:
        self._latest: tuple[RandomState, RandomState] | None = None
        self._parted: dict[str, str] = {}
        """How each generator that is apart came to be."""
        self._at_the_start: dict[str, str] = {}
        self._drawn_from: set[str] = set()

    def add(self, pair: Pair) -> None:
        a, b, last = pair.a.step.random, pair.b.step.random, self._latest
        self._latest = (a, b) if a and b and not pair.pooled else None
        if not (a and b):
            return
        before, after = _apart(a.before, b.before), _apart(a.after, b.after)
        began = f"parted after step {pair.index - 1:,}" if pair.index else "differs from the start"
        # One run may draw its noise before its first forward and the other behind it, and end up in the same place.
        self._at_the_start = {name: self._parted.get(name, began) for name in before if name in (*after, *self._parted)}
        within = f"parted within step {pair.index:,}, and was apart after step {pair.index:,}"
        self._parted = {name: self._at_the_start.get(name, within) for name in after}
        self._drawn_from = {name for name in a.after if not last or last[0].after.get(name) != a.after[name]}

    def explain(self, first: Difference) -> Difference:
        """The likely causes lead the message. A generator that this step leaves alone is only mentioned."""
        if self._latest is None:
            return first
        a, b = (state.epoch for state in self._latest)
        leading: list[str] = []
        trailing: list[str] = []
        for name, how in self._at_the_start.items():
            is_likely = name in self._drawn_from and first.stage in ("weights", "input", "loss", "gradient")
            (leading if is_likely else trailing).append(
                f"{NAMES.get(name, name)} random generator {how}: one run drew more numbers, or has another seed"
            )
        if first.stage == "input" and a != b and None not in (a, b):
            leading.append(f"the sampler's epoch, which seeds its random order, is {a} in a and {b} in b")
        message = "; ".join([*leading, first.message, *trailing])
        return replace(first, random=bool(leading or trailing), message=message)


def _apart(a: dict[str, int], b: dict[str, int]) -> list[str]:
    """One that a run has never touched does not bear on it, as where only a framework seeds NumPy's."""
    return [name for name in a if name in b and a[name] != b[name]]
