"""While `gradtight audit` waits for the program: print each finding once it is sure, and keep `--json` up to date."""

import sys
import time
from contextlib import suppress
from pathlib import Path

from gradtight.audit.interim import Accepted
from gradtight.audit.merge import combine, load
from gradtight.audit.record import Finding, Report
from gradtight.errors import GradtightError
from gradtight.report import json_file, outputs, terminal
from gradtight.report.style import wants_colour

# A program that ends this soon after a finding has it printed only in its report.
PATIENCE_SECONDS = 1.0
_UNFINISHED = "it was still running when this report was written"


class Progress:
    def __init__(self, accepted: Accepted, json_path: Path | None) -> None:
        self._accepted = accepted
        # A pipe cannot take back what it was given, so it gets the last report alone.
        self._json_path = None if json_path is None or outputs.is_stream(json_path) else json_path
        self._versions: list[tuple[int, int]] = []
        self._steps = 0
        self._waiting: list[Finding] = []
        self._waiting_since = 0.0
        self._shown: set[object] = set()

    def look(self, saved: list[Path]) -> None:
        """Call it often, with the files that the processes have saved."""
        versions = [(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, saved)]
        if versions != self._versions:
            self._versions = versions
            self._read(saved)
        if self._waiting and time.monotonic() - self._waiting_since >= PATIENCE_SECONDS:
            outputs.show(terminal.early(self._waiting, self._steps, wants_colour(sys.stderr)), sys.stderr)
            self._shown.update(map(_identity, self._waiting))
            self._waiting = []

    def heading(self) -> str:
        """What sets the report apart from the findings that were printed before it."""
        return "\ngradtight: the whole report, with the findings above and their final counts\n" if self._shown else ""

    def _read(self, saved: list[Path]) -> None:
        processes = load(saved)
        report = combine(processes)
        self._accepted.apply(report)
        sure = self._accepted.sure_and_new(report)
        if not self._waiting:
            self._waiting_since = time.monotonic()
        running = not all(process["ended"] for process in processes)
        self._waiting = [finding for finding in sure if running and _identity(finding) not in self._shown]
        self._steps = report.steps
        if self._json_path:
            _mark_unfinished(report, sure)
            with suppress(GradtightError):  # the last report's writing tells of it
                outputs.write_all({self._json_path: json_file.render(report)})


def _identity(finding: Finding) -> object:
    """Its parameters and its other lines may grow as the run goes on."""
    return finding.rule, finding.optimizer, *((place.file, place.line) for place in finding.locations[:2])


def _mark_unfinished(report: Report, sure: list[Finding]) -> None:
    report.failure = _UNFINISHED
    for finding in report.problems:
        if finding not in sure:
            finding.severity, finding.message = "note", f"so far, {finding.message}"
