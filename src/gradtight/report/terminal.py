"""An audit's report as text."""

import re

from gradtight.audit.faults import listed
from gradtight.audit.record import SEVERITIES, Finding, LossSeen, OptimizerSeen, Report
from gradtight.diff.compare.wording import count
from gradtight.report.style import paint, plain

# A library's file goes by its package, or its path would push the line off the screen.
_INSTALLED = re.compile(r"^.*[/\\](site|dist)-packages[/\\]")
_WIDEST_SOURCE = 56
_MOST_OPTIMIZERS = 12
VERDICT_STYLES = {"faulty": "error", "clean": "clean", "none": "warning"}


def render(report: Report, colour: bool = False) -> str:
    ending = [plain(_optimizer(seen, report.losses)) for seen in report.optimizers[:_MOST_OPTIMIZERS]]
    ending += ["and more optimizers"] if len(report.optimizers) > _MOST_OPTIMIZERS else []
    in_the_verdict = report.withheld if report.verdict == "none" else []
    ending += [plain(f"unchecked: {line}") for line in report.unchecked if line not in in_the_verdict]
    ending.append(paint(f"gradtight: {verdict(report)}", VERDICT_STYLES[report.verdict], colour))
    new = [_finding(finding, colour) for finding in report.findings if not finding.known]
    known = [paint(known_line(finding), "dim", colour) for finding in report.findings if finding.known]
    return _paragraphs([*new, known, ending])


def early(findings: list[Finding], steps: int, colour: bool = False) -> str:
    """Findings that are printed amid the program's own output."""
    heading = f"gradtight: found in the first {count(steps, 'optimizer step')}; the program goes on"
    return "\n" + _paragraphs([[paint(heading, "bold", colour)], *(_finding(each, colour) for each in findings)])


def known_line(finding: Finding) -> str:
    places = "".join(f" ({place.file}:{place.line})" for place in finding.locations[:1])
    return f"known[{finding.rule}]: {finding.message}{places}"


def _paragraphs(blocks: list[list[str]]) -> str:
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def verdict(report: Report) -> str:
    new = [finding for finding in report.findings if not finding.known]
    counts = [(sum(f.severity == severity for f in new), severity) for severity in SEVERITIES]
    found = [count(*pair) for pair in counts if pair[0]]
    found += [f"{known} known"] if (known := len(report.findings) - len(new)) else []
    found += [f"{report.silenced} silenced"] if report.silenced else []
    steps = count(report.steps, "optimizer step")
    failure = f"; the program failed: {report.failure}" if report.failure else ""
    if report.verdict == "faulty":
        return f"{', '.join(found)} in {steps}{failure}"
    extra = f" ({', '.join(found)})" if found else ""
    if report.verdict == "clean":
        faults = "new faults" if any(f.known and f.severity != "note" for f in report.findings) else "faults"
        return f"no {faults} in {'what was seen of ' if report.unchecked else ''}{steps}{extra}"
    reason = f" after {steps}" if report.steps else ": no optimizer step was seen"
    return f"no verdict{reason}{extra}{failure}" + "".join(f"; {line}" for line in report.withheld)


def _finding(finding: Finding, colour: bool) -> list[str]:
    places = [f"{_INSTALLED.sub('', place.file)}:{place.line}" for place in finding.locations]
    sources = [_shortened(place.source) for place in finding.locations]
    title = paint(f"{finding.severity}[{finding.rule}]", finding.severity, colour)
    lines = [title + paint(f": {finding.message}", "bold", colour)]
    for place, source, location in zip(places, sources, finding.locations, strict=True):
        where = paint(place.ljust(max(map(len, places))), "dim", colour)
        code = plain(source.ljust(max(map(len, sources))))
        lines.append(f"  {where}  {code}  {paint(location.note, finding.severity, colour)}".rstrip())
    return [*lines, f"  {paint('fix:', 'bold', colour)} {plain(finding.fix)}"]


def _shortened(source: str) -> str:
    """In the middle, as a line often ends in the call that matters."""
    half = _WIDEST_SOURCE // 2
    return source if len(source) <= _WIDEST_SOURCE else f"{source[: half - 1]}...{source[2 - half :]}"


def _optimizer(seen: OptimizerSeen, losses: list[LossSeen]) -> str:
    fed = dict.fromkeys(loss.name for loss in losses if seen.name in loss.feeds or seen.name in loss.by_hand)
    skipped = f" ({seen.skipped:,} skipped)" if seen.skipped else ""
    source = f" on {listed(fed, 4)}" if fed else ""
    return f"{seen.name} ({seen.kind}, {listed(seen.networks)}): {count(seen.steps, 'step')}{skipped}{source}"
