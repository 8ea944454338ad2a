"""Put numbers and differences of tensors into words."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradtight.diff.format.fingerprint import Fingerprint, factor, gap

# Below this, a gap is what another order of 32-bit operations gives.
ROUNDING = 1e-5
# Half precision moves a gradient by about this much, so a factor is looked for through it.
FACTOR_SLACK = 0.05
# Tensors this far apart, whose 32-bit norms agree to the last bits, hold the same values in other places.
PERMUTED, SAME_NORM = 0.01, 3e-7


class Explanation(NamedTuple):
    text: str
    """A predicate that follows `is`, such as `4 times larger in b`."""
    factor: float | None = None


def explain(pairs: Sequence[tuple[Fingerprint, Fingerprint]], elements: int) -> Explanation:
    """What the first pair's difference is, given all pairs that differ and the first one's element count."""
    a, b = pairs[0]
    for run, mine, other in (("b", b, a), ("a", a, b)):
        if not mine.finite:
            return Explanation(f"not finite in {run}" if other.finite else "not finite in either run")
        if mine.size == 0 < other.size:
            return Explanation(f"all zeros in {run}")
    apart = gap(a, b)
    if apart < ROUNDING:
        amount = f"by {share(apart)} of its norm" if apart else "in its last bits"
        return Explanation(f"different {amount}, which is as little as rounding gives (--rtol allows that)")
    ratio = factor(pairs, FACTOR_SLACK) if len(pairs) > 1 or elements > 1 else None
    if ratio is None and elements > 2:
        ratio = factor(pairs[:1], ROUNDING * 10)
    if ratio is not None:
        return Explanation(times(ratio), ratio)
    if apart > PERMUTED and math.isclose(a.size, b.size, rel_tol=SAME_NORM):
        return Explanation("of the same norm but different, as if its values were permuted or signs flipped")
    if not 0.5 < b.size / a.size < 2:
        rough = float(f"{max(a.size, b.size) / min(a.size, b.size):.3g}")
        return Explanation(f"different, and its norm is {times(rough if b.size > a.size else 1 / rough)}")
    return Explanation(f"different by about {share(apart)} of its norm")


def times(ratio: float) -> str:
    size = abs(ratio)
    if size == 1 and ratio < 0:
        return "of the opposite sign in b"
    scale = f"{number(size)} times larger" if size > 1 else f"{number(1 / size)} times smaller"
    return f"{scale} in b" + (", with the opposite sign" if ratio < 0 else "")


def number(value: float) -> str:
    return f"{value:,.0f}" if 100 <= abs(value) < 1e15 else f"{value:.6g}"


def share(value: float) -> str:
    if value >= 0.1:
        return f"{value:.0%}"
    if value >= 1e-3:
        return f"{value * 100:.2g}%"
    return f"{value:.1e}" if value else "0"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def some(names: Sequence[str]) -> str:
    rest = f" and {len(names) - 3:,} more" if len(names) > 3 else ""
    return ", ".join(names[:3]) + rest
