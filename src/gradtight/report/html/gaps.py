"""The layout of a diff's gaps: a map by step and layer, and the largest gap at each step."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate, groupby

from gradtight.diff.compare.comparison import GapTable
from gradtight.diff.compare.growth import LARGEST_GAP
from gradtight.report.html import chart

# Shade 0 is for equal tensors, and shade n for gaps from the nth of these up to the next.
_BOUNDS = (5e-324, 1e-6, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1, LARGEST_GAP)
LEGEND = ("equal", "< 1e-6", "1e-6", "1e-5", "1e-4", "0.1%", "1%", "10%", "100%", "200%, NaN")
_MOST_TICKS = 8


@dataclass
class GapMap:
    cells: dict[int, list[tuple[int, int, int]]]
    """For each shade, runs of cells: their first column, their layer, and their length."""
    ticks: list[tuple[int, str]]
    parting: int | None
    """The column that holds the first difference."""
    largest: chart.Chart


def lay_out(table: GapTable, gaps: list[list[float | None]], first_step: int | None) -> GapMap | None:
    """`gaps` is one of the table's two grids. None if nothing in it was compared."""
    gaps = list(accumulate(gaps, _latest))
    compared = [(step, [gap for gap in row if gap is not None]) for step, row in zip(table.steps, gaps, strict=True)]
    largest = [(step, max(row)) for step, row in compared if row]
    if not largest:
        return None
    cells = defaultdict(list)
    for layer, history in enumerate(zip(*gaps, strict=True)):
        column = 0
        for shade, run in groupby(None if gap is None else bisect_right(_BOUNDS, gap) for gap in history):
            length = len(list(run))
            if shade is not None:
                cells[shade].append((column, layer, length))
            column += length
    columns = range(0, len(table.steps), chart.round_steps(0, len(table.steps) - 1, _MOST_TICKS).step)
    return GapMap(
        dict(cells),
        [(column, f"{table.steps[column]:,}") for column in columns],
        None if first_step is None else max(bisect_right(table.steps, first_step) - 1, 0),
        chart.lay_out(largest),
    )


def _latest(old: list[float | None], new: list[float | None]) -> list[float | None]:
    """Optimizers take turns, so a layer keeps its gap until its own next step."""
    return [before if now is None else now for before, now in zip(old, new, strict=True)]
