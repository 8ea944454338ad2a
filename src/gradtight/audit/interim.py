"""What can be said of a run that is still going. Nothing here imports torch."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradtight.audit.baseline import Baseline
from gradtight.audit.record import Finding, Report
from gradtight.audit.silencing import Silencing

# Once or twice may be a trial pass or a change of stage, which a longer run turns into a note.
_REPEATED = 3
# These rules weigh their cases against the whole run, in which a few odd batches at the start count for nothing.
_REGULAR = 16
# How often a fault must have happened to be sure. The other rules judge what has not happened yet, such as a step or a
# gradient that may come after a warm-up, and so wait for the end.
_SURE_AFTER = {
    ("non-finite", "error"): 1,
    ("double-step", "error"): 1,
    **{(rule, "error"): _REPEATED for rule in ("leak", "stale-grad", "loss-scale", "stale-graph", "stale-cast")},
    **{(rule, "error"): _REPEATED for rule in ("broadcast", "double-activation")},
    **{(rule, "error"): _REGULAR for rule in ("lost-grad", "clip")},
}


@dataclass(frozen=True)
class Accepted:
    """What the user has put up with: the launcher and each of its processes must agree on that."""

    silencing: Silencing
    baseline: Baseline

    def to_dict(self) -> dict[str, Any]:
        return {"folder": str(self.silencing.folder), "baseline": Report(findings=self.baseline.findings).to_dict()}

    @classmethod
    def from_dict(cls, data: dict[str, Any]) -> "Accepted":
        return cls(Silencing.find(Path(data["folder"])), Baseline(Report.from_dict(data["baseline"]).findings))

    def apply(self, report: Report) -> None:
        self.silencing.apply(report)
        self.baseline.apply(report)

    def sure_and_new(self, report: Report) -> list[Finding]:
        """Of a report that `apply` has had."""
        return [each for each in report.problems if is_sure(each) and not self.baseline.may_come_to_cover(each)]


def is_sure(finding: Finding) -> bool:
    """Whether it stands, whatever the rest of the run does."""
    needed = _SURE_AFTER.get((finding.rule, finding.severity))
    return needed is not None and finding.count >= needed
