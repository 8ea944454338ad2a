"""The layout of a line chart over steps, in shares of its width and height."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

# Over a wider range than this, a linear scale would flatten all but the largest values.
_WIDEST_LINEAR = 100
_MOST_TICKS = 4

Tick = tuple[float, str]


@dataclass
class Chart:
    lines: list[list[tuple[float, float]]]
    breaks: list[float]
    """Where the value was not finite."""
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def lay_out(points: Sequence[tuple[int, float | None]]) -> Chart:
    """`points` are steps in rising order, each with a value of 0 or more, or None."""
    first, last = points[0][0], points[-1][0]
    height, y_ticks = _scale([value for _, value in points if value is not None])

    def across(step: int) -> float:
        return (step - first) / (last - first) if last > first else 0.5

    runs = groupby(points, key=lambda point: point[1] is not None)
    lines = [[(across(step), height(value or 0)) for step, value in run] for finite, run in runs if finite]
    breaks = [across(step) for step, value in points if value is None]
    return Chart(lines, breaks, [(across(step), f"{step:,}") for step in round_steps(first, last)], y_ticks)


def round_steps(first: int, last: int, most: int = _MOST_TICKS) -> range:
    stride = max(1, round(_round_up(max(last - first, 1) / most)))
    return range(-(-first // stride) * stride, last + 1, stride)


def _scale(values: list[float]) -> tuple[Callable[[float], float], list[Tick]]:
    largest = max(values, default=0) or 1
    smallest = min(filter(None, values), default=largest)
    if largest <= _WIDEST_LINEAR * smallest and 1e-100 < largest < 1e100:
        stride = _round_up(largest / _MOST_TICKS)
        count = math.ceil(largest / stride)
        return lambda value: value / stride / count, [(i / count, f"{i * stride:g}") for i in range(count + 1)]
    low, high = math.ceil(math.log10(smallest)) - 1, math.ceil(math.log10(largest))
    decades = math.ceil((high - low) / _MOST_TICKS)
    # Zero has no logarithm, and gets the lowest tick for itself.
    low = high - decades * (math.ceil((high - low) / decades) + (0 in values))
    ticks = [((power - low) / (high - low), _power(power)) for power in range(low, high + 1, decades)]
    ticks[0] = (0, "0") if 0 in values else ticks[0]
    return lambda value: (math.log10(value) - low) / (high - low) if value else 0, ticks


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10(value))
    return next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= value)


def _power(exponent: int) -> str:
    return f"{10.0**exponent:g}" if abs(exponent) < 4 else f"1e{exponent}"
