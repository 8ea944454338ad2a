"""An audit's report as JSON."""

import json

from gradtight.audit.record import Report


def render(report: Report) -> str:
    return json.dumps(report.to_dict(), indent=2, allow_nan=False) + "\n"
