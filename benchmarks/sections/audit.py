"""What `gradtight audit` costs a correct program, which here is the tuned loop."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.race import Contender, Run, race
from benchmarks.results import Figure, Result
from benchmarks.sections.loops import SMALL, SMALL_FUSED, same_weights
from benchmarks.ways import TUNED
from benchmarks.ways.by_hand import LEAK_STARTS

# A width of 203 has ten times the elements of one of 64.
_GROWN = {"parameter tensors": {"layers": 100}, "parameter elements": {"width": 203}, "graph": {"uses": 10}}
# A large graph's first full trace ends within 10 steps, and the next comes after 200.
_TRACED_TURNS = 2


def hifigan(device: str) -> Result:
    tiny = {"name": "hifigan", "size": "tiny", "batch_size": 8}
    return Result(
        "Audit, tiny HiFi-GAN, 150 steps", _overhead(*_pair(tiny, device, turns=30, steps=5, together=True), limit=1.05)
    )


def short_steps(device: str) -> Result:
    tiny = {"name": "hifigan", "size": "tiny", "batch_size": 1}
    figures = _overhead(*_pair(tiny, device, turns=30, steps=5, together=True), limit=1.05)
    return Result("Audit, tiny HiFi-GAN at batch 1, 150 steps", figures)


def vits(device: str) -> Result:
    plain, audited = _pair({"name": "vits"}, device, turns=30, steps=5, together=True)
    between = sum(audited.seconds[_TRACED_TURNS:]) / sum(plain.seconds[_TRACED_TURNS:])
    figures = [
        Figure.at_most("time between full traces over unaudited", between, 1.1),
        Figure("the same for all steps", f"{sum(audited.seconds) / sum(plain.seconds):.2f}"),
        same_weights("final weights", [audited.gap_to(plain)]),
    ]
    return Result("Audit, small VITS, 150 steps", figures)


def small(device: str) -> Result:
    figures = _overhead(*_pair(SMALL, device, turns=300, steps=10), limit=1.3)
    _, rules = _audited(Contender("by_hand:late_leak", SMALL, faulty=True), device, turns=1, steps=3000)
    late = Figure(f"a leak from step {LEAK_STARTS:,} on", ", ".join(rules) or "missed", "leak", "leak" in rules)
    return Result("Audit, small GAN, 3,000 steps", [*figures, late])


def memory(device: str) -> Result:
    runs, _ = _audited(Contender(TUNED, SMALL_FUSED), device, turns=10, steps=3000)
    first, *later = runs["audited"].resident
    figure = Figure.at_most("growth in memory since step 3,000", (max(later) - first) / 1e6, 10, " MB")
    return Result("Audit, small GAN, 30,000 steps", [figure])


def growth(device: str) -> Result:
    base = _added_seconds({}, device)
    figures = [Figure("added time", f"{base:.2f} s")]
    for what, options in _GROWN.items():
        ratio = _added_seconds(options, device) / base
        figures.append(Figure.at_most(f"added time at ten times the {what}", ratio, 10, " times"))
    return Result("Audit, deep GAN, 100 steps", figures)


def _added_seconds(options: dict[str, int], device: str) -> float:
    plain, audited = _pair({"name": "deep", **options}, device, turns=10, steps=10, together=True)
    return sum(audited.seconds) - sum(plain.seconds)


def _overhead(plain: Run, audited: Run, limit: float) -> list[Figure]:
    return [
        Figure.at_most("time of all steps over unaudited", sum(audited.seconds) / sum(plain.seconds), limit),
        Figure("the same for a typical step", str(audited.time_over(plain))),
        Figure("the same for the whole command", f"{audited.command_seconds / plain.command_seconds:.2f}"),
        same_weights("final weights", [audited.gap_to(plain)]),
    ]


def _pair(workload: dict[str, Any], device: str, **plan: Any) -> tuple[Run, Run]:
    runs, _ = _audited(Contender(TUNED, workload), device, beside_plain=True, **plan)
    return runs["plain"], runs["audited"]


def _audited(
    plain: Contender, device: str, beside_plain: bool = False, **plan: Any
) -> tuple[dict[str, Run], list[str]]:
    """The runs, and the rules of the errors and warnings that the audit found."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        audited = replace(plain, under=["audit", "--json", str(path)])
        runs = race({"audited": audited} | ({"plain": plain} if beside_plain else {}), device, **plan)
        report = json.loads(path.read_bytes())
    if report["steps"] != (taken := 2 * plan["turns"] * plan["steps"]):
        raise SystemExit(f"The audit saw {report['steps']} of {taken} optimizer steps: {report['unchecked']}")
    return runs, sorted({finding["rule"] for finding in report["findings"] if finding["severity"] != "note"})
