"""A comparison as text for a terminal, or for a failing test."""

from pathlib import Path

from gradtight.diff.compare.comparison import Comparison, Difference, RunLocation
from gradtight.diff.compare.growth import LARGEST_GAP
from gradtight.diff.compare.wording import count, share, some
from gradtight.report.style import paint, plain

MOST_LINES_PER_RUN = 4


def diff_text(comparison: Comparison, a: str, b: str, colour: bool = False) -> str:
    first = comparison.first
    lines = [plain(f"a: {a}"), plain(f"b: {b}"), ""]
    if first:
        lines += [*_headline(first, colour), *_places(first.locations, colour), *_extent(first, comparison)]
    else:
        lines.append(paint(sameness(comparison), tone(comparison), colour))
    rest = [what for what in comparison.unchecked if first or what not in comparison.withheld]
    lines += [paint("unchecked:", "note", colour) + plain(f" {what}") for what in rest]
    return "\n".join(lines)


def sameness(comparison: Comparison) -> str:
    how = f"within rtol {comparison.rtol:g}" if comparison.rtol else "bit for bit"
    if comparison.withheld:
        agreed = f"{count(comparison.steps['compared'], 'step')} agree {how}"
        return f"no verdict: {agreed}, but this was not compared: {'; '.join(comparison.withheld)}"
    but = ", except for what is unchecked" if comparison.unchecked else ""
    return f"same: {count(comparison.steps['compared'], 'step')}, {how}{but}"


def tone(comparison: Comparison) -> str:
    return {"same": "clean", "different": "error", "none": "warning"}[comparison.verdict]


def place_of(first: Difference) -> str:
    where = [f"step {first.step}", first.optimizer]
    where += [f"rank {first.rank}"] if first.rank else []
    where += [f"process {first.process}"] if first.process else []
    return ", ".join(where)


def zoom_hints(first: Difference) -> list[str]:
    hint = f"for the module and the term, record both with --zoom {first.step}, or use gradtight compare"
    return [hint] if first.needs_zoom else []


def shown_places(locations: list[RunLocation]) -> list[RunLocation]:
    by_line = {(place.run, place.file, place.line): place for place in reversed(locations)}
    once = list(dict.fromkeys(by_line[place.run, place.file, place.line] for place in locations))
    return [place for run in "ab" for place in [p for p in once if p.run == run][:MOST_LINES_PER_RUN]]


def growth_marks(comparison: Comparison) -> list[str]:
    return [
        f"{share(gap) if gap < LARGEST_GAP else 'not finite'} after step {step:,}" for step, gap in comparison.growth
    ]


def _headline(first: Difference, colour: bool) -> list[str]:
    title = paint(f"different[{first.stage}]", "error", colour) + paint(f": {place_of(first)}", "bold", colour)
    return [title, *(plain(f"  {clause}") for clause in first.message.split("; "))]


def _places(locations: list[RunLocation], colour: bool) -> list[str]:
    shown = shown_places(locations)
    labels = [f"{place.run}  {short_path(place.file)}:{place.line}" for place in shown]
    width = max(map(len, labels), default=0)
    return [
        f"  {paint(label.ljust(width), 'dim', colour)}  {plain(place.source)}".rstrip()
        for place, label in zip(shown, labels, strict=True)
    ]


def _extent(first: Difference, comparison: Comparison) -> list[str]:
    lines = [plain(f"  parameters: {some(first.parameters)}")] if len(first.parameters) > 1 else []
    lines += [f"  {hint}" for hint in zoom_hints(first)]
    marks = growth_marks(comparison)
    return lines + ([f"  gap of the weights: {', '.join(marks)}"] if marks else [])


def short_path(file: str) -> str:
    path = Path(file)
    return str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else file
