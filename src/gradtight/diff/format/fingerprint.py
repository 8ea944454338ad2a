"""What a trace keeps of a tensor, and what can be told from it without the tensor."""

import math
from collections.abc import Sequence
from typing import NamedTuple

PROJECTIONS = 6
# Sketches of equal tensors agree to this share even if a device multiplies in reduced precision.
SKETCH_NOISE = 0.02


class Fingerprint(NamedTuple):
    hash: int
    """32 bits that depend on every value and on its position."""
    norm: float
    sketch: tuple[float, ...]
    """Fixed random projections, scaled so that the distance of two sketches estimates that of the tensors."""

    @property
    def finite(self) -> bool:
        return math.isfinite(sum(self.sketch))

    @property
    def size(self) -> float:
        """The norm, or its estimate where the squares left the range of 32 bits."""
        return self.norm if 1e-17 < self.norm < math.inf else math.hypot(*self.sketch)


def equal(a: Fingerprint, b: Fingerprint) -> bool:
    # The hash is weakest against flipped signs, which the sketch sees best.
    return a.hash == b.hash and not math.dist(a.sketch, b.sketch) > SKETCH_NOISE * a.size


def distance(a: Fingerprint, b: Fingerprint) -> float:
    """An estimate of the norm of the two tensors' difference."""
    if equal(a, b):
        return 0.0
    if not (a.finite and b.finite):
        return math.inf
    return min(max(math.dist(a.sketch, b.sketch), abs(a.size - b.size)), a.size + b.size)


def gap(a: Fingerprint, b: Fingerprint) -> float:
    """The distance as a share of the larger norm: 0 if equal, 2 if opposite, infinite if either is."""
    apart = distance(a, b)
    return apart / max(a.size, b.size) if 0 < apart < math.inf else apart


def minus(a: Fingerprint, b: Fingerprint) -> Fingerprint:
    """The sketch of a difference, as projections are linear. Its norm is an estimate, and it has no hash."""
    sketch = tuple(x - y for x, y in zip(a.sketch, b.sketch, strict=True))
    return Fingerprint(hash(sketch), math.hypot(*sketch), sketch)


def factor(pairs: Sequence[tuple[Fingerprint, Fingerprint]], slack: float) -> float | None:
    """The one number that turns each pair's first tensor into its second, to within the share `slack`."""
    first = [value for a, _ in pairs for value in a.sketch]
    second = [value for _, b in pairs for value in b.sketch]
    exact = all(side.size == side.norm for pair in pairs for side in pair)
    sizes = [math.hypot(*(pair[side].norm for pair in pairs)) for side in (0, 1)]
    sizes = sizes if exact else [math.hypot(*first), math.hypot(*second)]
    if not all(0 < size < math.inf for size in sizes):
        return None
    ratio = math.copysign(sizes[1] / sizes[0], sum(x * y for x, y in zip(first, second, strict=True)))
    rest = math.dist([ratio * value for value in first], second)
    # Noise is a factor near 1 too, but then the factor explains little of the distance.
    if rest <= slack * sizes[1] and rest < 0.1 * math.dist(first, second):
        return _rounded(ratio, noise=min(3 * rest / sizes[1] + 1e-6, 0.02))
    return None


def _rounded(ratio: float, noise: float) -> float:
    """The power of two or whole number that noise has blurred, or else four digits of the way from 1."""
    if abs(ratio) < 1:
        return 1 / _rounded(1 / ratio, noise)
    size = abs(ratio)
    for candidate in (2.0 ** round(math.log2(size)), round(size)):
        if (candidate > 1 or ratio < 0) and math.isclose(size, candidate, rel_tol=noise):
            return math.copysign(candidate, ratio)
    return math.copysign(1 + float(f"{size - 1:.4g}"), ratio)
