"""A picture of `metrics.jsonl`."""

import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from gradtight.atomic import replacing


def draw(metrics: Path, picture: Path) -> None:
    """One panel for each phase and one for validation, with a line for each value that they log."""
    panels = _panels(metrics)
    if not panels:
        return
    figure = Figure(figsize=(3.6 * len(panels), 3), layout="constrained")
    for axes, (title, lines) in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name, points in lines.items():
            axes.plot(list(points), list(points.values()), ".-" if len(points) < 30 else "-", label=name)
        axes.set(title=title, xlabel="step")
        axes.grid(alpha=0.3)
        axes.legend(loc="upper right", fontsize="small")
    with replacing(picture, follows_link=False) as partial:
        figure.savefig(partial, dpi=90)


def _panels(metrics: Path) -> list[tuple[str, dict[str, dict[int, float]]]]:
    panels: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    with metrics.open(encoding="utf-8") as lines:
        for row in map(json.loads, lines):
            for key, value in row.items():
                title, _, name = key.partition("/")
                if name not in ("", "lr", "grad_norm") and value is not None:
                    panels[title][name][row["step"]] = value
    return sorted(panels.items())
