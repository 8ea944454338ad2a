"""From call stacks to the lines that a report shows."""

import linecache
from pathlib import Path

from gradtight.audit.faults import Spot
from gradtight.audit.record import Location
from gradtight.probe.sites import Line, Site

_MOST_LOCATIONS = 6
_LONGEST_SOURCE = 400


def locate(site: Site, role: str, note: str = "") -> Location:
    return _location(site.line, role, note)


def locations(spots: list[Spot]) -> list[Location]:
    """The user's line for each spot, then the lines that called those, as a helper's own say little."""
    sited = [(spot.site, spot.role, spot.note) for spot in spots if spot.site]
    sites = [site for site, _, _ in sited]
    found: dict[Line, Location] = {}
    for site, role, note in sited:
        line = site.line
        if inside := _inside_library(site, sites):
            found.setdefault(line, _location(line, "caller", "runs this loop"))
            line = inside
        if line in found:
            found[line].note = found[line].note or note
        else:
            found[line] = _location(line, role, note)
    users = [[line for line in site.lines if line.user] for site in sites]
    for lines, (_, role, _) in zip(users, sited, strict=True):
        if role in ("backward", "step", "clear", "cut", "clip") and len(lines) > 1 and not _is_entry(lines):
            found.setdefault(lines[1], _location(lines[1], "caller", f"calls line {lines[0].number}"))
    return list(found.values())[:_MOST_LOCATIONS]


def _inside_library(site: Site, sites: list[Site]) -> Line | None:
    """Where one line of the user's runs both a backward and a step, the library's line at which they part."""
    rivals = [other for other in sites if other is not site and other.line == site.line]
    if not site.in_library or not rivals:
        return None
    outward = site.lines[::-1]
    shared = max(_shared(outward, other.lines[::-1]) for other in rivals)
    line = outward[min(shared, len(outward) - 1)]
    return site.lines[0] if line.user else line


def _shared(first: tuple[Line, ...], second: tuple[Line, ...]) -> int:
    return next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(first))


def _is_entry(lines: list[Line]) -> bool:
    """The caller is the script's last word, such as `main()` or `trainer.fit(model)`."""
    source = linecache.getlines(lines[1].file)
    return len(lines) == 2 and lines[1].number >= len(source) - 1


def _location(line: Line, role: str, note: str) -> Location:
    path = Path(line.file)
    file = str(path.relative_to(_START)) if path.is_relative_to(_START) else line.file
    return Location(file, line.number, role, note, linecache.getline(line.file, line.number).strip()[:_LONGEST_SOURCE])


# The program may change its directory, even to one that it then deletes.
_START = Path.cwd()
