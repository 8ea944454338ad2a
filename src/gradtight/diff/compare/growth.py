"""How far apart two runs are as they go on, in memory that does not grow with them."""

import math
from collections.abc import Iterable

from gradtight.diff.compare.comparison import GapTable
from gradtight.diff.compare.pair import Pair
from gradtight.diff.format.fingerprint import Fingerprint, distance, gap

MOST_ROWS = 128
MOST_COLUMNS = 64
LARGEST_GAP = 2.0

Row = dict[str, float]


class Growth:
    """The gap of all weights at the first difference, then 1, 10, 100 ... steps later, and at the end."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[float, float]] = {}
        self._marks: list[tuple[int, float]] = []
        self._end: tuple[int, float] | None = None
        self._wait = 0

    def add(self, pair: Pair, parted: bool) -> None:
        both = [(pair.a.step.updates[i], pair.b.step.updates[j]) for i, j in pair.matches]
        self._latest[pair.a.step.layout.name] = (
            math.hypot(*(distance(a, b) for a, b in both)),
            math.hypot(*(max(a.size, b.size) for a, b in both)),
        )
        if not parted:
            return
        apart, size = (math.hypot(*column) for column in zip(*self._latest.values(), strict=True))
        self._end = pair.index, _bounded(apart / size if size else 0.0)
        if not self._marks or pair.index >= self._marks[0][0] + self._wait:
            self._marks.append(self._end)
            self._wait = self._wait * 10 or 1

    def marks(self) -> list[tuple[int, float]]:
        return list(dict.fromkeys([*self._marks, self._end])) if self._end else []


class Gaps:
    """Builds the table of gaps by step and layer."""

    def __init__(self) -> None:
        self._span = 1
        self._rows: dict[int, tuple[Row, Row]] = {}
        self._layers: dict[str, None] = {}

    def add(self, pair: Pair) -> None:
        while pair.index // self._span >= MOST_ROWS:
            self._widen()
        weights, gradients = self._rows.setdefault(pair.index // self._span, ({}, {}))
        a, b = pair.a.step, pair.b.step
        for i, j in pair.matches:
            layer = a.layout.names[i].rpartition(".")[0] or a.layout.names[i]
            self._layers[layer] = None
            _raise_to(weights, layer, _gap(a.updates[i], b.updates[j]))
            if (a.gradients[i] or b.gradients[j]) and not pair.replayed:
                _raise_to(gradients, layer, _gap(a.gradients[i], b.gradients[j]))

    def table(self) -> GapTable:
        layers = list(self._layers)
        width = math.ceil(len(layers) / MOST_COLUMNS) or 1
        columns = [layers[start : start + width] for start in range(0, len(layers), width)]
        rows = sorted(self._rows.items())
        weights, gradients = (
            [[_largest(row[kind], column) for column in columns] for _, row in rows] for kind in (0, 1)
        )
        names = [" … ".join(dict.fromkeys([column[0], column[-1]])) for column in columns]
        return GapTable([index * self._span for index, _ in rows], names, weights, gradients)

    def _widen(self) -> None:
        old, self._rows = self._rows, {}
        self._span *= 2
        for index, rows in old.items():
            for merged, row in zip(self._rows.setdefault(index // 2, ({}, {})), rows, strict=True):
                for layer, value in row.items():
                    _raise_to(merged, layer, value)


def _gap(a: Fingerprint | None, b: Fingerprint | None) -> float:
    return _bounded(gap(a, b)) if a and b else 1.0


def _bounded(value: float) -> float:
    return float(f"{value:.3g}") if value < LARGEST_GAP else LARGEST_GAP


def _raise_to(row: Row, layer: str, value: float) -> None:
    row[layer] = max(value, row.get(layer, 0.0))


def _largest(row: Row, layers: Iterable[str]) -> float | None:
    return max((row[layer] for layer in layers if layer in row), default=None)
