"""An earlier report, whose findings are known and fail nothing. Nothing here imports torch."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

from gradtight.audit.record import SEVERITIES, Finding, Report
from gradtight.errors import GradtightError

# A report of a model with thousands of tensors has a few MiB. More is a checkpoint, given by mistake.
LARGEST_BYTES = 1 << 26


@dataclass(frozen=True)
class Baseline:
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def read(cls, path: Path) -> "Baseline":
        try:
            with path.open("rb") as file:
                content = file.read(LARGEST_BYTES + 1)
            if len(content) > LARGEST_BYTES:
                raise GradtightError(f"it is larger than the limit of {LARGEST_BYTES >> 20} MiB")
            return cls([_checked(finding) for finding in Report.from_dict(json.loads(content)).findings])
        except OSError as error:
            why = error.strerror
        except GradtightError as error:
            why = str(error)
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            why = "it is not a whole JSON report of an audit"
        raise GradtightError(f"cannot use {path} as a baseline: {why}")

    def apply(self, report: Report) -> None:
        """Mark what is known. Each known finding stands for one, so a second of its kind is new."""
        left = list(self.findings)
        # Of two with one key, the known one is that whose lines read as they did.
        for same_lines in (True, False):
            for finding in report.findings:
                matches = (known for known in left if _covers(known, finding, same_lines))
                if not finding.known and (known := next(matches, None)):
                    finding.known = True
                    left.remove(known)

    def may_come_to_cover(self, finding: Finding) -> bool:
        """Early in a run, a known fault may have reached only some of its parameters."""
        return any(
            _covers(known, replace(finding, parameters=known.parameters), same_lines=False)
            for known in self.findings
            if set(finding.parameters) < set(known.parameters)
        )


def _covers(known: Finding, finding: Finding, same_lines: bool) -> bool:
    if SEVERITIES.index(finding.severity) < SEVERITIES.index(known.severity):
        return False
    if same_lines and [place.source for place in known.locations] != [place.source for place in finding.locations]:
        return False
    # Reports of gradtight's first release call an optimizer `self` where a wrapper steps it.
    unnamed = (known.optimizer or "").partition("#")[0] == "self"
    optimizer = finding.optimizer if unnamed else known.optimizer
    return replace(known, optimizer=optimizer, test=known.test or finding.test).key == finding.key


def _checked(finding: Finding) -> Finding:
    texts = [finding.rule, finding.optimizer or "", *finding.parameters, *(place.source for place in finding.locations)]
    if finding.severity not in SEVERITIES or not all(isinstance(text, str) for text in texts):
        raise ValueError(finding)
    return finding
