"""One report from the files that the processes of a program have left. Nothing here imports torch."""

import json
import signal
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from gradtight.audit.faults import listed
from gradtight.audit.record import SEVERITIES, Finding, Location, Report
from gradtight.audit.rules import rank_drift
from gradtight.audit.summary import distinct
from gradtight.launch.command import Outcome


def merge(outcome: Outcome) -> Report:
    processes = [json.loads(path.read_text(encoding="utf-8")) for path in outcome.outputs]
    processes.sort(key=lambda process: process["rank"])
    reports = [Report.from_dict(process["report"]) for process in processes]
    main = max(reports, key=lambda report: report.steps, default=Report())
    findings = list(main.findings)
    for report in reports:
        for finding in () if report is main else report.findings:
            finding.loss = _same_loss(finding.loss, report, main)
            findings.append(finding)
    findings += _drifts(processes)
    main.findings = sorted(distinct(findings), key=lambda finding: SEVERITIES.index(finding.severity))
    main.unchecked = list(dict.fromkeys(line for report in reports for line in report.unchecked))
    main.withhold([line for report in reports for line in report.withheld])
    main.withhold([*outcome.problems, *outcome.unfinished, *outcome.absent])
    if outcome.stopped:
        main.withhold(_cut_short(processes))
    # Ranks take the same steps together; processes that are not ranks each take their own.
    main.steps = max(main.steps, sum(r.steps for r, p in zip(reports, processes, strict=True) if p["rank"] == 0))
    main.failure = _failure(outcome, reports)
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


def _drifts(processes: list[dict[str, Any]]) -> Iterator[Finding]:
    runs: Counter[tuple[str, int]] = Counter()
    groups: dict[object, list[rank_drift.Replica]] = defaultdict(list)
    for process in processes:
        # A command may run several jobs on one port, one after the other.
        runs[process["job"], process["rank"]] += 1
        for index, data in enumerate(process["replicas"]):
            places = {key: data[key] and Location(**data[key]) for key in ("step", "backward")}
            places["definitions"] = [place and Location(**place) for place in data["definitions"]]
            key = process["job"], runs[process["job"], process["rank"]], index
            groups[key].append(rank_drift.Replica(**{**data, **places}))
    for replicas in groups.values():
        yield from rank_drift.check(replicas)
