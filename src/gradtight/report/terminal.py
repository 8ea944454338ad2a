"""An audit's report as text."""

import os
from typing import TextIO

from gradtight.audit.faults import listed
from gradtight.audit.record import SEVERITIES, Finding, LossSeen, OptimizerSeen, Report

_COLOURS = {"error": "1;31", "warning": "1;33", "note": "1;36", "clean": "1;32", "bold": "1", "dim": "2"}
_WIDEST_SOURCE = 56
_MOST_OPTIMIZERS = 12


def wants_colour(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def render(report: Report, colour: bool = False) -> str:
    page = _Page(colour)
    blocks = [page.finding(finding) for finding in report.findings]
    blocks.append([*page.seen(report), *(f"unchecked: {line}" for line in report.unchecked), page.verdict(report)])
    return "\n\n".join("\n".join(block) for block in blocks) + "\n"


def _plain(text: str) -> str:
    """Source and names come from the program, and must not steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class _Page:
    def __init__(self, colour: bool) -> None:
        self._colour = colour

    def paint(self, text: str, style: str) -> str:
        return f"\x1b[{_COLOURS[style]}m{_plain(text)}\x1b[0m" if self._colour and text else _plain(text)

    def finding(self, finding: Finding) -> list[str]:
        places = [f"{place.file}:{place.line}" for place in finding.locations]
        sources = [place.source for place in finding.locations]
        sources = [s if len(s) <= _WIDEST_SOURCE else s[: _WIDEST_SOURCE - 3] + "..." for s in sources]
        lines = [
            self.paint(f"{finding.severity}[{finding.rule}]", finding.severity)
            + self.paint(f": {finding.message}", "bold")
        ]
        for place, source, location in zip(places, sources, finding.locations, strict=True):
            where = self.paint(place.ljust(max(map(len, places))), "dim")
            code = _plain(source.ljust(max(map(len, sources))))
            lines.append(f"  {where}  {code}  {self.paint(location.note, finding.severity)}".rstrip())
        return [*lines, f"  {self.paint('fix:', 'bold')} {_plain(finding.fix)}"]

    def seen(self, report: Report) -> list[str]:
        lines = [_plain(_optimizer(seen, report.losses)) for seen in report.optimizers[:_MOST_OPTIMIZERS]]
        if len(report.optimizers) > _MOST_OPTIMIZERS:
            lines.append("and more optimizers")
        return lines

    def verdict(self, report: Report) -> str:
        counts = [(sum(f.severity == severity for f in report.findings), severity) for severity in SEVERITIES]
        found = [_counted(*pair) for pair in counts if pair[0]]
        found += [f"{report.silenced} silenced"] if report.silenced else []
        steps = _counted(report.steps, "optimizer step")
        failure = f"; the program failed: {report.failure}" if report.failure else ""
        if report.verdict == "faulty":
            return self.paint(f"gradtight: {', '.join(found)} in {steps}{failure}", "error")
        extra = f" ({', '.join(found)})" if found else ""
        if report.verdict == "clean":
            return self.paint(f"gradtight: no faults in {steps}{extra}", "clean")
        reason = f" after {steps}" if report.steps else ": no optimizer step was seen"
        return self.paint(f"gradtight: no verdict{reason}{extra}{failure}", "warning")


def _optimizer(seen: OptimizerSeen, losses: list[LossSeen]) -> str:
    fed = dict.fromkeys(loss.name for loss in losses if seen.name in loss.feeds or seen.name in loss.by_hand)
    skipped = f" ({seen.skipped:,} skipped)" if seen.skipped else ""
    source = f" on {listed(fed, 4)}" if fed else ""
    return f"{seen.name} ({seen.kind}, {listed(seen.networks)}): {_counted(seen.steps, 'step')}{skipped}{source}"
