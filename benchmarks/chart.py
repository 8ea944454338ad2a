"""The time of each way over the tuned loop's, with a panel for each workload."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.results import Result
from benchmarks.ways import OURS, WAYS

_BLUE, _GREY, _INK = "#2a6fdb", "#b4bac2", "#24292f"


def draw(results: Sequence[Result], path: Path) -> None:
    figure = Figure(figsize=(2.5 * len(results) + 1.2, 3.4), layout="constrained")
    (panels,) = figure.subplots(1, len(results), sharex=True, sharey=True, squeeze=False)
    for axes, result in zip(panels, results, strict=True):
        _panel(axes, result)
    panels[0].set_xlim(0, 1.22 * max(loop.time.high for result in results for loop in result.loops))
    panels[0].invert_yaxis()
    figure.supxlabel("Time over the tuned loop: median and quartiles. Shorter is faster.", fontsize=10)
    figure.savefig(path, dpi=130, metadata={"Software": None})


def _panel(axes: Axes, result: Result) -> None:
    for loop in (each for each in result.loops if each.way in WAYS):
        low, median, high = loop.time
        color = _BLUE if loop.way in OURS else _GREY
        axes.barh(loop.way, median, 0.7, color=color, xerr=[[median - low], [high - median]], ecolor=_INK)
        axes.annotate(f"{median:.2f}", (max(high, 1), loop.way), (4, 0), textcoords="offset points", va="center")
    axes.axvline(1, color=_INK, linewidth=0.7, linestyle=":")
    axes.set_title(result.title, fontsize=11, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(left=False)
