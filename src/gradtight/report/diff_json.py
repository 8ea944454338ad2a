"""A comparison as JSON."""

import json
from dataclasses import asdict

from gradtight.diff.compare.comparison import Comparison

FORMAT = 1


def diff_json(comparison: Comparison) -> str:
    record = {
        "format": FORMAT,
        "same": comparison.same,
        "rtol": comparison.rtol,
        "verdict": comparison.verdict,
        "withheld": comparison.withheld,
        "steps": comparison.steps,
        "unchecked": comparison.unchecked,
        "first": comparison.first and asdict(comparison.first),
        "unsteady": comparison.unsteady,
        "needed_rtol": comparison.needed_rtol,
        "growth": [{"step": step, "gap": gap} for step, gap in comparison.growth],
        "gaps": asdict(comparison.gaps),
    }
    return json.dumps(record, indent=2, allow_nan=False) + "\n"
