"""One report from the files that the processes of a program have left. Nothing here imports torch."""

import json
import signal
from dataclasses import replace
from pathlib import Path
from typing import Any

from gradtight.audit.faults import listed
from gradtight.audit.judge import judge_processes
from gradtight.audit.record import Report
from gradtight.audit.summary import distinct
from gradtight.launch.command import Outcome


def merge(outcome: Outcome) -> Report:
    processes = load(outcome.outputs)
    report = combine(processes)
    report.withhold([*outcome.problems, *outcome.unfinished, *outcome.absent])
    if any(process["failed_fast"] for process in processes):
        report.withhold(["the rest of the run, which --fail-fast ended at its first new error"])
    elif outcome.stopped:
        report.withhold(_cut_short(processes))
    report.failure = _failure(outcome, [Report.from_dict(process["report"]) for process in processes])
    return report


def load(paths: list[Path]) -> list[dict[str, Any]]:
    """By rank."""
    return sorted((json.loads(path.read_text(encoding="utf-8")) for path in paths), key=lambda process: process["rank"])


def combine(processes: list[dict[str, Any]]) -> Report:
    """What the processes have seen, however they end."""
    reports = [Report.from_dict(process["report"]) for process in processes]
    main = max(reports, key=lambda report: report.steps, default=Report())
    for report in reports:
        if report is not main:
            main.findings += [replace(each, loss=_same_loss(each.loss, report, main)) for each in report.findings]
    main.unchecked = list(dict.fromkeys(line for report in reports for line in report.unchecked))
    judge_processes([(process["rank"], process["states"]) for process in processes], main)
    main.findings = distinct(main.findings)
    main.withhold([line for report in reports for line in report.withheld])
    # Ranks take the same steps together; processes that are not ranks each take their own.
    main.steps = max(main.steps, sum(r.steps for r, p in zip(reports, processes, strict=True) if p["rank"] == 0))
    return main


def _cut_short(processes: list[dict[str, Any]]) -> list[str]:
    waiting = dict.fromkeys(name for process in processes for name in process["waiting"])
    if not waiting:
        return []
    return [
        f"--steps ended the run before the first step of {listed(waiting)}: raise it, or leave it out; "
        "a network that is not meant to train needs no optimizer"
    ]


def _same_loss(key: str | None, source: Report, target: Report) -> str | None:
    """The id that `target` has for a loss of `source`."""
    wanted = [(loss.location, loss.reaches) for loss in source.losses if loss.id == key]
    return next((loss.id for loss in target.losses if (loss.location, loss.reaches) in wanted), None)


def _failure(outcome: Outcome, reports: list[Report]) -> str | None:
    if outcome.interrupted:
        return "interrupted"
    if outcome.returncode < 0:
        return f"killed by signal {-outcome.returncode} ({signal.strsignal(-outcome.returncode)})"
    if outcome.returncode:
        # A launcher's own error only says that one of its ranks has failed.
        causes = [report.failure for report in sorted(reports, key=lambda r: not r.losses) if report.failure]
        return causes[0] if causes else f"exit status {outcome.returncode}"
    return None
