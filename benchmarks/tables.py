"""Results as Markdown, which reads well in a terminal too."""

from collections.abc import Iterable, Sequence

from tabulate import tabulate

from benchmarks.results import Result

_VERDICTS = {True: "yes", False: "**no**", None: ""}


def figures(results: Iterable[Result]) -> str:
    rows = [
        ["" if index else result.title, figure.what, figure.measured, figure.target, _VERDICTS[figure.met]]
        for result in results
        for index, figure in enumerate(result.figures)
    ]
    return _table(["Work", "Figure", "Measured", "Target", "Met"], rows)


def loops(result: Result) -> str:
    rows = [
        [
            loop.way,
            str(loop.time),
            _rounded(loop.step_seconds * 1e3),
            _rounded(loop.step_flops / 1e9),
            _rounded(loop.peak_bytes / 1e6),
        ]
        for loop in result.loops
    ]
    return _table([result.title, "Time over tuned", "ms a step", "GFLOP a step", "Peak MB"], rows)


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    table: str = tabulate(rows, header, tablefmt="github", disable_numparse=True)
    return table
