"""An audit or a diff as HTML: a whole page, or a fragment for a notebook. Neither has a script or a link."""

import re
from bisect import bisect_right
from functools import cache
from importlib.metadata import version
from itertools import accumulate
from typing import Any
from unicodedata import east_asian_width

from jinja2 import Environment, PackageLoader, StrictUndefined

from gradtight.audit.faults import listed
from gradtight.audit.record import OptimizerSeen, Report
from gradtight.diff.compare import wording
from gradtight.diff.compare.comparison import STAGES, Comparison
from gradtight.report import diff_text, terminal
from gradtight.report.html import chart, flow, gaps, routes, timeline
from gradtight.report.style import plain


def audit(report: Report, whole: bool = True) -> str:
    found = routes.routes_of(report)
    return _render(
        "audit",
        whole,
        report=report,
        headline=terminal.verdict(report),
        tone=routes.gravest(report.findings) or terminal.VERDICT_STYLES[report.verdict],
        routes=found,
        flow=flow.lay_out(found),
        timeline=timeline.lay_out(report, found.networks),
        norms=[(seen, _norms(seen)) for n in found.networks if (seen := n.optimizer) and seen.norms],
    )


def diff(comparison: Comparison, a: str, b: str, whole: bool = True) -> str:
    first, table = comparison.first, comparison.gaps
    grids = {"gradients": table.gradients, "weights": table.weights}
    maps = {name: gaps.lay_out(table, grid, first.step if first else None) for name, grid in grids.items()}
    return _render(
        "diff",
        whole,
        comparison=comparison,
        names={"a": a, "b": b},
        headline=f"the runs part at {diff_text.place_of(first)}" if first else diff_text.sameness(comparison),
        tone=diff_text.tone(comparison),
        stages=STAGES,
        places=diff_text.shown_places(first.locations) if first else [],
        hints=diff_text.zoom_hints(first) if first else [],
        growth=diff_text.growth_marks(comparison),
        maps={name: found for name, found in maps.items() if found},
        legend=gaps.LEGEND,
    )


def _norms(seen: OptimizerSeen) -> chart.Chart:
    """Findings count an optimizer's steps from 1."""
    return chart.lay_out([(step + 1, norm) for step, norm in seen.norms])


def _render(command: str, whole: bool, **values: Any) -> str:
    template = _environment().get_template(f"{command}.html")
    return template.render(values, command=command, whole=whole, version=version("gradtight"))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.filters |= {"fit": _fit, "count": wording.count, "listed": listed, "path": _path}
    environment.filters |= {"covering": routes.covering, "gravest": routes.gravest, "tone": routes.tone_of}
    return environment


def _printable(value: object) -> object:
    """Coordinates need no more than a decimal, and control characters must not reorder the page's text."""
    if isinstance(value, float):
        return f"{round(value, 1):g}"
    return plain(value) if type(value) is str else value


def _path(file: str) -> str:
    """A notebook's kernel gives each cell the name of a temporary file, which means nothing to its author."""
    return "cell" if re.search(r"ipykernel_\d+.\d+\.py$", file) else diff_text.short_path(file)


def _fit(text: str, columns: int) -> str:
    """Shorten in the middle, as SVG has no text-overflow and names tend to differ at either end."""
    widths = [1 + (east_asian_width(character) in "WF") for character in text]
    if sum(widths) <= columns:
        return text
    head, tail = (bisect_right(list(accumulate(side)), (columns - 1) // 2) for side in (widths, widths[::-1]))
    return f"{text[:head]}…{text[-tail:]}"
