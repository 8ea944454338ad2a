"""From call stacks to the lines that a report shows."""

import linecache
from pathlib import Path

from gradtight.audit.faults import FaultLocation
from gradtight.audit.record import Location, Report
from gradtight.probe.sites import Line, Site

# More than these would not fit a screen: lines of a finding, and characters of generated or minified code.
_MOST_LOCATIONS = 7
_LONGEST_SOURCE = 400
_ACTIONS = ("backward", "step", "clear", "clip", "unscale")


def shorten(report: Report, folder: Path) -> None:
    """Name files from the folder that the audit was started in, whatever the program has changed to since."""
    places = [place for finding in report.findings for place in finding.locations]
    places += [seen.location for seen in report.losses]
    places += [seen.location for seen in report.iteration if seen.location]
    for place in places:
        if (path := Path(place.file)).is_relative_to(folder):
            place.file = str(path.relative_to(folder))


def locate(site: Site, role: str, note: str = "") -> Location:
    return _location(site.line, role, note)


def locations(calls: list[FaultLocation], backwards: list[Site], steps: list[Site]) -> list[Location]:
    """The user's line for each call, a framework's own lines, and then the callers, as a helper's lines say little.

    `backwards` and `steps` are all of the run's.
    """
    sited = [(site, role, note) for site, role, note in calls if site]
    actions = [site for site, role, _ in sited if role in _ACTIONS]
    # One line that runs both, such as `trainer.fit()`, shows nothing: the library's own line is shown as well.
    loops = {site.line for site in backwards} & {site.line for site in steps}
    found: dict[Line, Location] = {}
    for site, role, note in sited:
        line = site.line
        if line in loops and line.user and site.in_library:
            found.setdefault(line, _location(line, "caller", "runs this loop"))
            line = _inside_library(site, [*actions, *backwards, *steps]) if role in _ACTIONS else site.lines[0]
        known = found.setdefault(line, _location(line, role, note))
        known.note = known.note or note
    found = dict(sorted(found.items(), key=lambda item: (not item[0].user, item[1].role == "caller")))
    for site, _, _ in sited:
        callers = [line for line in site.lines if line.user][1:2]
        # A caller that they all share, such as `main()` or `trainer.fit()`, tells nothing apart.
        if callers and not all(callers[0] in other.lines for other in actions):
            found.setdefault(callers[0], _location(callers[0], "caller", f"calls line {site.line.number}"))
    return list(found.values())[:_MOST_LOCATIONS]


def _inside_library(site: Site, sites: list[Site]) -> Line:
    """Where one line of the user's runs several of these calls, the library's line at which they part."""
    outward = site.lines[::-1]
    shared = max((_shared(outward, other.lines[::-1]) for other in sites if other is not site), default=len(outward))
    line = outward[min(shared, len(outward) - 1)]
    return site.lines[0] if line.user else line


def _shared(first: tuple[Line, ...], second: tuple[Line, ...]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def _location(line: Line, role: str, note: str) -> Location:
    return Location(
        line.file, line.number, role, note, linecache.getline(line.file, line.number).strip()[:_LONGEST_SOURCE]
    )
