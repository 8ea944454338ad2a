"""The settings of each parameter's group."""

from typing import Any

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Match, Pair
from gradtight.diff.compare.tolerance import RESOLUTION, close_numbers
from gradtight.diff.compare.wording import ROUNDING
from gradtight.diff.format.fingerprint import gap

# These choose among implementations of one formula, so they can explain rounding and nothing more.
IMPLEMENTATION = ("foreach", "fused", "capturable", "differentiable")


def check_hyperparameters(pair: Pair, had_effect: bool) -> Difference | None:
    a, b = pair.a.step, pair.b.step
    by_groups: dict[tuple[int, int], list[Match]] = {}
    for i, j in pair.matches:
        by_groups.setdefault((a.layout.groups[i], b.layout.groups[j]), []).append((i, j))
    rounding = had_effect and all(gap(a.updates[i], b.updates[j]) < ROUNDING for i, j in pair.matches)
    changes: list[str] = []
    differing: list[Match] = []
    if had_effect and a.layout.kind != b.layout.kind:
        changes.append(f"the optimizer is {a.layout.kind} in a and {b.layout.kind} in b")
    for (in_a, in_b), matches in by_groups.items():
        if found := _changes(a.hyperparameters[in_a], b.hyperparameters[in_b], pair.rtol, rounding):
            where = f"in parameter group {in_a}, " if len(by_groups) > 1 else ""
            changes += [] if differing else [where + change for change in found]
            differing += matches
    if not changes:
        return None
    return pair.difference("hyperparameters", "; ".join(changes), sorted(differing) or pair.matches)


def _changes(a: dict[str, Any], b: dict[str, Any], rtol: float, rounding: bool) -> list[str]:
    # Settings carry no noise of training, and a beta of 0.99 is not one of 0.999 at any tolerance.
    tolerance = min(rtol, RESOLUTION)
    return [
        f"{key} is {_show(value, b[key])} in a and {_show(b[key], value)} in b"
        for key, value in a.items()
        if key in b and (rounding or key not in IMPLEMENTATION) and not _same(value, b[key], tolerance)
    ]


def _show(value: Any, other: Any) -> str:
    """A schedule's 0.0024000000000000002 is 0.0024, unless the last digits are what differs."""
    if isinstance(value, float) and not _same(value, other, 1e-9):
        return f"{value:.10g}"
    return repr(tuple(value) if isinstance(value, list) else value)


def _same(a: Any, b: Any, rtol: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_same(x, y, rtol) for x, y in zip(a, b, strict=True))
    if isinstance(a, int | float) and isinstance(b, int | float):
        return close_numbers(a, b, rtol)
    return bool(a == b)
