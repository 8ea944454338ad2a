"""The result of a diff, from which each kind of report is written."""

from dataclasses import dataclass, field
from typing import Literal

STAGES = ("schedule", "weights", "input", "loss", "gradient", "hyperparameters", "update", "buffers")


@dataclass(frozen=True)
class RunLocation:
    run: str
    """`a` or `b`."""
    file: str
    line: int
    source: str
    role: str
    """`module`, `term`, `forward`, `backward`, `unscale`, `clip` or `step`."""


@dataclass(frozen=True)
class Term:
    name: str
    file: str
    line: int


@dataclass(frozen=True)
class Difference:
    step: int
    stage: str
    optimizer: str
    message: str
    parameter: str | None = None
    parameters: list[str] = field(default_factory=list)
    """All that differ at this stage. `parameter` is the first of them."""
    factor: float | None = None
    """What b's values are, as a multiple of a's, where one number explains the difference."""
    rank: int = 0
    process: int = 0
    """Which of the program's trainings, if it runs several in processes of their own."""
    locations: list[RunLocation] = field(default_factory=list)
    module: str | None = None
    """The first innermost module at which the runs differ, by its name in a."""
    side: str | None = None
    """`input`, `output` or `gradient`."""
    random: bool | None = None
    """The random generators were already apart when this step began."""
    term: Term | None = None
    """The addend of the loss that differs or is missing."""
    needs_zoom: bool = False
    """A recording that zooms in on this step may tell the module and the term."""


@dataclass(frozen=True)
class GapTable:
    """The largest relative gap in each span of steps (a row) and layer (a column).

    A gap is 0 for equal tensors and at most 2, which also stands for one that is not finite. It is None where
    nothing was compared. Spans widen and neighbouring layers merge so that the table stays small.
    """

    steps: list[int]
    """The first step of each row."""
    layers: list[str]
    weights: list[list[float | None]]
    gradients: list[list[float | None]]


@dataclass(frozen=True)
class Comparison:
    rtol: float
    steps: dict[str, int]
    """How many steps `a` and `b` hold, and how many were `compared`."""
    first: Difference | None
    growth: list[tuple[int, float]]
    """Some steps from the first difference on, each with the relative gap of all weights after it."""
    gaps: GapTable
    unchecked: list[str]
    withheld: list[str] = field(default_factory=list, kw_only=True)
    """Those of `unchecked` that may hide a difference in what was trained, and so rule out `same`."""
    unsteady: bool = field(default=False, kw_only=True)
    """A program was run twice, and differed from itself."""
    needed_rtol: float | None = field(default=None, kw_only=True)
    """The tolerance that covers that, if one does."""

    @property
    def verdict(self) -> Literal["same", "different", "none"]:
        if self.first:
            return "different"
        return "none" if self.withheld else "same"

    @property
    def same(self) -> bool:
        return self.verdict == "same"
