"""The timeline of one iteration: a row for each event, and whose gradient each optimizer holds meanwhile."""

from collections import Counter
from dataclasses import dataclass, field

from gradtight.audit.record import EventSeen, Report
from gradtight.report.html.routes import Network, Route, gravest

_LONGEST_REPEAT = 24


@dataclass
class Cell:
    """One optimizer at one event. A route's slot is its place among the bars of the column."""

    involved: bool
    before: dict[int, Route]
    after: dict[int, Route]
    written: int | None

    @property
    def resting(self) -> "Cell":
        return Cell(False, self.after, self.after, None)


@dataclass
class Moment:
    event: EventSeen
    times: int = 1
    repeat: tuple[int, int] | None = None
    """If it ends a block that repeats: the block's rows, and how often it runs."""
    cells: list[Cell] = field(default_factory=list)
    tone: str | None = None
    remark: str = ""


@dataclass
class Column:
    name: str
    routes: list[Route]


@dataclass
class Timeline:
    columns: list[Column]
    moments: list[Moment]


def lay_out(report: Report, networks: list[Network]) -> Timeline:
    columns = [Column(n.optimizer.name, [r for r in n.routes if r.fate != "cut"]) for n in networks if n.optimizer]
    moments = _fold_blocks(_fold_rows(report.iteration))
    steps = Counter(name for event in report.iteration if event.kind.endswith("step") for name in event.optimizers)
    loops = any(0 < steps[seen.name] < seen.steps for seen in report.optimizers)
    for column in columns:
        # What is left at the end of one iteration is there when the next begins.
        cells = _follow(column, moments, {})
        cells = _follow(column, moments, cells[-1].after) if loops else cells
        for moment, cell in zip(moments, cells, strict=True):
            moment.cells.append(cell)
    for moment in moments:
        _blame(moment, report)
    return Timeline(columns, moments)


def _follow(column: Column, moments: list[Moment], held: dict[int, Route]) -> list[Cell]:
    slots = {route.source.seen.id: slot for slot, route in enumerate(column.routes)}
    cells = []
    for moment in moments:
        event, before = moment.event, held
        involved = column.name in event.optimizers
        written = slots.get(event.loss or "") if involved else None
        if written is not None:
            held = held | {written: column.routes[written]}
        elif involved and event.kind == "clear":
            held = {}
        cells.append(Cell(involved, before, held, written))
    return cells


def _blame(moment: Moment, report: Report) -> None:
    event = moment.event
    here = event.location and (event.location.file, event.location.line, event.kind.removeprefix("skipped "))
    for finding in report.problems:
        # A helper's one line may serve several optimizers.
        concerned = finding.optimizer in event.optimizers or (event.loss and event.loss == finding.loss)
        for place in finding.locations:
            if concerned and (place.file, place.line, place.role) == here and place.note:
                moment.tone, moment.remark = gravest([finding]), place.note
                return


def _fold_rows(events: list[EventSeen]) -> list[Moment]:
    moments: list[Moment] = []
    for event in events:
        if moments and moments[-1].event == event:
            moments[-1].times += 1
        else:
            moments.append(Moment(event))
    return moments


def _fold_blocks(moments: list[Moment]) -> list[Moment]:
    """A critic's five steps, or the batches of a window, are shown once."""
    folded: list[Moment] = []
    while moments:
        repeats = [(rows, _runs(moments, rows)) for rows in range(2, _LONGEST_REPEAT)]
        rows, runs = max(repeats, key=lambda repeat: repeat[0] * (repeat[1] - 1))
        rows = rows if runs > 1 else 1
        folded += moments[:rows]
        folded[-1].repeat = (rows, runs) if runs > 1 else None
        moments = moments[rows * runs :]
    return folded


def _runs(moments: list[Moment], rows: int) -> int:
    runs = 1
    while moments[rows * runs : rows * (runs + 1)] == moments[:rows]:
        runs += 1
    return runs
