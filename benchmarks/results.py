"""What a section of the benchmark finds, and how it is kept for the docs."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

FORMAT = 1


class Spread(NamedTuple):
    low: float
    median: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        """The quartiles."""
        return cls(*statistics.quantiles(values, method="inclusive"))

    def __str__(self) -> str:
        return f"{self.median:.2f} ({self.low:.2f} to {self.high:.2f})"


@dataclass(frozen=True)
class Figure:
    what: str
    measured: str
    target: str = ""
    met: bool | None = None

    @classmethod
    def at_most(cls, what: str, value: float | Spread, limit: float, unit: str = "") -> "Figure":
        middle, text = (value.median, str(value)) if isinstance(value, Spread) else (value, f"{value:.2f}")
        return cls(what, text + unit, f"at most {limit}{unit}", middle <= limit)


@dataclass(frozen=True)
class Loop:
    """One way of training one workload."""

    way: str
    time: Spread
    """Over the tuned loop's."""
    step_seconds: float
    step_flops: int
    peak_bytes: int
    gap: float | None
    """To the tuned loop's final weights: see `Run.gap_to`."""


@dataclass(frozen=True)
class Result:
    title: str
    figures: list[Figure]
    loops: list[Loop] = field(default_factory=list)
    machine: str = ""

    def save(self, path: Path) -> None:
        path.write_text(json.dumps({"format": FORMAT, **asdict(self)}, indent=1) + "\n", encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Result":
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise SystemExit(f"{path} has format {saved['format']}, not {FORMAT}: run its section again with --docs.")
        figures = [Figure(**figure) for figure in saved["figures"]]
        loops = [Loop(**loop | {"time": Spread(*loop["time"])}) for loop in saved["loops"]]
        return cls(saved["title"], figures, loops, saved["machine"])
