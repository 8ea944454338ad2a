"""Findings that the user has asked not to hear of: by a comment on a line, or in pyproject.toml."""

import re
import tomllib
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gradtight.audit.places import shorten
from gradtight.audit.record import Finding, Report
from gradtight.audit.rules import NAMES
from gradtight.errors import GradtightError

_COMMENT = re.compile(r"#\s*gradtight:\s*ignore(?:\[([^\]]*)\]|(?![\w\[-]))")


@dataclass(frozen=True)
class Silencing:
    folder: Path
    root: Path = Path()
    ignore: frozenset[str] = frozenset()
    per_file: dict[str, frozenset[str]] = field(default_factory=dict)

    @classmethod
    def find(cls, folder: Path) -> "Silencing":
        """From the nearest pyproject.toml in or above `folder`."""
        path = next((p for f in (folder, *folder.parents) if (p := f / "pyproject.toml").is_file()), None)
        if path is None:
            return cls(folder)
        try:
            settings = tomllib.loads(path.read_text(encoding="utf-8-sig")).get("tool", {}).get("gradtight", {})
        except (OSError, ValueError) as error:
            raise GradtightError(f"cannot read {path}: {error}") from error
        per_file = settings.get("per-file-ignores", {}) if isinstance(settings, dict) else None
        if not isinstance(per_file, dict) or settings.keys() - {"ignore", "per-file-ignores"}:
            raise GradtightError(
                f"{path}: [tool.gradtight] takes `ignore`, a list of rules, "
                "and `per-file-ignores`, a table of such lists"
            )
        patterns = {pattern: _rules(rules, path) for pattern, rules in per_file.items()}
        return cls(folder, path.parent, _rules(settings.get("ignore", []), path), patterns)

    def apply(self, report: Report) -> None:
        """Drop what is silenced, and name files from the folder that the audit was started in."""
        shorten(report, self.folder)
        kept = [finding for finding in report.findings if not self._silences(finding)]
        report.silenced += len(report.findings) - len(kept)
        report.findings = kept

    def _silences(self, finding: Finding) -> bool:
        for location in finding.locations:
            comment = _COMMENT.search(location.source)
            if comment and (comment[1] is None or finding.rule in re.split(r"[\s,]+", comment[1])):
                return True
            path = self.folder / location.file
            name = (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()
            if any(finding.rule in rules and fnmatch(name, glob) for glob, rules in self.per_file.items()):
                return True
        return finding.rule in self.ignore


def _rules(names: Any, path: Path) -> frozenset[str]:
    if not isinstance(names, list) or any(name not in NAMES for name in names):
        raise GradtightError(f"{path}: {names!r} is not a list of rules; the rules are {', '.join(NAMES)}")
    return frozenset(names)
