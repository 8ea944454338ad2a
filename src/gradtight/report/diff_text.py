"""A comparison as text for a terminal, or for a failing test."""

from pathlib import Path

from gradtight.diff.comparison import Comparison, Difference, Location
from gradtight.diff.wording import count, share, some

MOST_LINES_PER_RUN = 4


def diff_text(comparison: Comparison, a: str, b: str) -> str:
    first = comparison.first
    lines = [f"a: {a}", f"b: {b}", ""]
    lines += _different(first, comparison) if first else [_same(comparison)]
    if comparison.unchecked:
        lines += ["", "unchecked:", *(f"  {sentence}" for sentence in comparison.unchecked)]
    return "\n".join(lines)


def _same(comparison: Comparison) -> str:
    how = f"within rtol {comparison.rtol:g}" if comparison.rtol else "bit for bit"
    but = ", except for what is unchecked" if comparison.unchecked else ""
    return f"same: {count(comparison.steps['compared'], 'step')} agree {how}{but}"


def _different(first: Difference, comparison: Comparison) -> list[str]:
    where = [f"step {first.step}", first.optimizer]
    where += [f"rank {first.rank}"] if first.rank else []
    where += [f"process {first.process}"] if first.process else []
    lines = [f"different[{first.stage}]: {', '.join(where)}", f"  {first.message}", *_places(first.locations)]
    if len(first.parameters) > 1:
        lines.append(f"  parameters: {some(first.parameters)}")
    if comparison.growth:
        marks = ", ".join(f"{share(gap)} after step {step:,}" for step, gap in comparison.growth)
        lines.append(f"  gap of the weights: {marks}")
    return lines


def _places(locations: list[Location]) -> list[str]:
    shown = [place for run in "ab" for place in [p for p in locations if p.run == run][:MOST_LINES_PER_RUN]]
    labels = [f"{_short(place.file)}:{place.line}" for place in shown]
    width = max(map(len, labels), default=0)
    return [f"  {p.run}  {label:<{width}}  {p.source}".rstrip() for p, label in zip(shown, labels, strict=True)]


def _short(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
