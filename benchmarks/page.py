"""Writing the kept results into docs/benchmarks.md, between the comments that mark its generated parts."""

import re
from collections import defaultdict
from pathlib import Path

from benchmarks import chart, tables
from benchmarks.results import Result
from benchmarks.sections import ALL_SECTIONS

KEPT = Path(__file__).parent / "measured"
PAGE = Path(__file__).parent.parent / "docs" / "benchmarks.md"
CHART = PAGE.parent / "images" / "benchmarks.png"


def keep(section: str, result: Result) -> None:
    """Replace one section's figures, and leave the others as they were last measured."""
    KEPT.mkdir(exist_ok=True)
    result.save(KEPT / f"{section}.json")
    results = kept()
    PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), results), encoding="utf-8")
    if result.loops:
        chart.draw([each for each in results.values() if each.loops], CHART)


def kept() -> dict[str, Result]:
    return {section: Result.load(path) for section in ALL_SECTIONS if (path := KEPT / f"{section}.json").exists()}


def filled(page: str, results: dict[str, Result]) -> str:
    parts = {
        "figures": tables.figures(results.values()),
        "loops": "\n\n".join(tables.loops(result) for result in results.values() if result.loops),
        "machine": _machines(results),
    }
    marked = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.DOTALL)
    return marked.sub(lambda match: f"{match[1]}\n\n{parts[match[2]]}\n\n{match[3]}", page)


def _machines(results: dict[str, Result]) -> str:
    sections = defaultdict(list)
    for section, result in results.items():
        sections[result.machine].append(f"`{section}`")
    if len(sections) == 1:
        return next(iter(sections))
    return "\n".join(f"- {', '.join(names)}: {machine}" for machine, names in sections.items())
