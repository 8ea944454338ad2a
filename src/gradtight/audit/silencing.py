"""Findings that the user has asked not to hear of: by a comment on a line, or in pyproject.toml."""

import math
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from gradtight.audit.places import shorten
from gradtight.audit.record import Finding, Report
from gradtight.audit.rules import NAMES
from gradtight.errors import GradtightError

_COMMENT = re.compile(r"#\s*gradtight:\s*ignore(?:\[([^\]]*)\]|(?![\w\[-]))")

# The largest projects' files have about 100 KiB, and under ten levels.
LARGEST_BYTES = 1 << 20
DEEPEST = 100
# tomllib's time and memory grow with the square of a dotted key's length.
_LONG_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{DEEPEST}}}""")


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
        tools = _read(path).get("tool")
        settings = tools.get("gradtight", {}) if isinstance(tools, dict) else {}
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
        commented = set(_commented(report.findings))
        kept = [each for i, each in enumerate(report.findings) if not (i in commented or self._ignores(each))]
        report.silenced += len(report.findings) - len(kept)
        report.findings = kept

    def _ignores(self, finding: Finding) -> bool:
        for location in finding.locations:
            path = self.folder / location.file
            name = (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()
            if any(finding.rule in rules and fnmatch(name, glob) for glob, rules in self.per_file.items()):
                return True
        return finding.rule in self.ignore


def _commented(findings: list[Finding]) -> Iterator[int]:
    """The indices of those that a comment silences.

    Many findings may show one line, such as `trainer.fit()`. Its comment is for those that begin with it, or else for
    the one that shows it soonest. If that leaves several, nothing tells which was meant, and all are reported.
    """
    claims: dict[object, list[tuple[float, int]]] = defaultdict(list)
    for index, finding in enumerate(findings):
        for position, place in enumerate(finding.locations):
            comment = _COMMENT.search(place.source)
            if comment and (comment[1] is None or finding.rule in re.split(r"[\s,]+", comment[1])):
                rank = math.inf if place.role == "caller" else position
                claims[place.file, place.line, comment[1] and finding.rule].append((rank, index))
    for claimants in claims.values():
        best = min(claimants)[0]
        closest = {index for rank, index in claimants if rank == best}
        if best == 0 or len(closest) == 1:
            yield from closest


def _read(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > LARGEST_BYTES:
            raise GradtightError(f"cannot read {path}: it is larger than the limit of {LARGEST_BYTES >> 20} MiB")
        text = path.read_text(encoding="utf-8-sig")
        if not _LONG_KEY.search(text):
            content = tomllib.loads(text)
            if _is_shallow(content):
                return content
    except (OSError, ValueError) as error:
        raise GradtightError(f"cannot read {path}: {error}") from error
    except RecursionError:
        pass
    raise GradtightError(f"cannot read {path}: it is nested deeper than the limit of {DEEPEST} levels")


def _is_shallow(content: dict[str, Any]) -> bool:
    level: list[Any] = [content]
    for _ in range(DEEPEST + 1):
        containers = [item.values() if isinstance(item, dict) else item for item in level]
        level = [part for parts in containers for part in parts if isinstance(part, dict | list)]
    return not level


def _rules(names: Any, path: Path) -> frozenset[str]:
    if not isinstance(names, list) or any(name not in NAMES for name in names):
        raise GradtightError(f"{path}: {names!r} is not a list of rules; the rules are {', '.join(NAMES)}")
    return frozenset(names)
