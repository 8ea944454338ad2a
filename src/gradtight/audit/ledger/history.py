"""What the ledger has learnt from a run: counts of what repeats, whose size does not grow with the run's length."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from gradtight.audit.events import Opt, Opts, Param, Params, StopGradient
from gradtight.probe.sites import Site

K = TypeVar("K")
T = TypeVar("T")

# Far more losses or kinds of step than a loop has; only a program that makes new ones without end gets there.
_MOST_PATTERNS = 4096
# An optimizer that steps on a loss under a quarter as often as another does so by accident, as at a change of stage.
_FEEDING_SHARE = 0.25


@dataclass(eq=False, slots=True)
class Record:
    """A record to which a rule can attach state of its own. That state goes when the ledger drops the record."""

    states: dict[type, Any] = field(default_factory=dict, init=False)

    def state(self, kind: type[T]) -> T:
        """This record's instance of a rule's class, made on first use."""
        state: T | None = self.states.get(kind)
        if state is None:
            state = self.states[kind] = kind()
        return state


@dataclass
class Discards:
    """How often a loss's gradient was thrown away, and before which of the optimizer's steps."""

    first_step: int
    last_step: int
    site: Site | None
    count: int = 0
    steps: int = 1
    """How many different steps it happened before."""


@dataclass(eq=False)
class LossHistory(Record):
    """All the backward passes from one place that write into the same optimizers' parameters."""

    site: Site
    name: str | None
    writes: Opts
    turn: Opts = frozenset()
    """Where one line in a loop serves several optimizers by turns: whose turn has just ended."""
    count: int = 0
    failed: bool = False
    used: Counter[Opt] = field(default_factory=Counter)
    """How many of its passes each optimizer has stepped on."""
    used_at_once: Counter[Opt] = field(default_factory=Counter)
    """Those that it stepped on before any other backward."""
    cleared_for: Counter[Opt] = field(default_factory=Counter)
    """That optimizer, and no other, was cleared between the last backward and this one, and nobody stepped."""
    fetched: Counter[Opt] = field(default_factory=Counter)
    """The program's own code has read its gradient before any step did: to log it, or to use it."""
    written_back: bool = False
    """After such a read, the program has written a gradient or a weight, so the read may have had an effect."""
    kept: bool = False
    """The program has taken its gradient out of `.grad` and held on to it."""
    cleared: dict[Opt, Discards] = field(default_factory=dict)
    """Without a step."""
    cleared_unread: dict[Opt, Discards] = field(default_factory=dict)
    """Without a step or a read."""
    set_aside: dict[Opt, Discards] = field(default_factory=dict)
    """Out of `.grad` during a step, and put back afterwards."""
    for_input: bool = False
    """The program has read an input's gradient after it."""
    tapped: bool = False
    """The program takes the gradient of something other than a parameter, by a hook or from an input."""
    caller: int | None = None
    """The line that tells it from another loss of the same name."""
    # The rest comes from full traces, and sums up the fields of the same names in `GraphSummary`.
    walked: int = 0
    """The passes whose graph was walked."""
    traced: int = 0
    made: Site | None = None
    on_data: bool = False
    reached: set[Param] = field(default_factory=set)
    order: set[tuple[Opt, Opt]] = field(default_factory=set)
    stops: dict[StopGradient, set[Param]] = field(default_factory=dict)

    @property
    def used_by_hand(self) -> Counter[Opt]:
        """The reads that count as a use. One that changes no gradient and no weight is logging, however it is spelt."""
        return self.fetched if self.written_back else Counter()

    @property
    def serves(self) -> Opts:
        """The optimizers whose share of it has ever been used, by a step or by hand."""
        return frozenset(self.used + self.used_by_hand)

    @property
    def feeds(self) -> Opts:
        """The optimizers that step on it as a rule, not just once in a while."""
        most = max(self.used.values(), default=0)
        return frozenset(opt for opt, count in self.used.items() if count >= _FEEDING_SHARE * most)

    @property
    def label(self) -> str:
        if self.name:
            return f"{self.name} (line {self.caller})" if self.caller else self.name
        site = self.made if self.made and self.site.in_library and self.made.line.user else self.site
        return f"the loss at line {self.caller or site.line.number}"

    def stop_before(self, opt: Opt) -> StopGradient | None:
        """The first stop-gradient between this loss and a parameter of the optimizer."""
        return next((stop for stop, params in self.stops.items() if not params.isdisjoint(opt.params)), None)


class Source(NamedTuple):
    """One ingredient of a step's gradient. Without a loss, the program put it there by hand."""

    loss: LossHistory | None
    state: Literal["fresh", "stale", "second-hand"]
    """Unused so far; used by this optimizer before; used by another that shares the parameters."""


@dataclass(eq=False)
class StepSources:
    """All the steps of one optimizer, from one place, whose gradient came from the same sources."""

    opt: Opt
    site: Site
    params: dict[Source, set[Param]]
    """What each source wrote; left empty for the ordinary step, on one fresh source."""
    count: int = 0
    shares: dict[Source, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Each source's norm over the sum of their norms, in the latest steps that were measured."""
    cosines: list[float] = field(default_factory=list)
    """Between the sources, where there are two."""


@dataclass
class Idle:
    """A run of steps in which a trainable parameter has had no gradient."""

    steps: int = 0
    traced: int = 0
    ran: int = 0
    """In how many of the traced ones it took part in a forward."""


@dataclass(eq=False)
class OptimizerHistory(Record):
    """What one optimizer has done."""

    steps: int = 0
    unexamined: int = 0
    """Further steps, which repeated a known pattern and were only counted."""
    skipped: int = 0
    """By a loss scaler."""
    empty: int = 0
    """Steps with no gradient at all."""
    empty_in_a_row: int = 0
    site: Site | None = None
    cleared_at: Site | None = None
    clears: int = 0
    trainable: Params = frozenset()
    trained: set[Param] = field(default_factory=set)
    """Those that have had gradient in a step."""
    idle: dict[Param, Idle] = field(default_factory=dict)
    longest_idle: Counter[Param] = field(default_factory=Counter)
    last_loss: LossHistory | None = None
    follows: Counter[LossHistory] = field(default_factory=Counter)
    """The last backward before each step."""
    preceded: Counter[LossHistory] = field(default_factory=Counter)
    """All the backward passes between any optimizer's step and one of its own."""
    waiting: Counter[LossHistory] = field(default_factory=Counter)
    """The backward passes that have written its gradients since its last step."""
    longest_wait: int = 0
    first_step: int = 0
    last_step: int = 0
    """Both counted in the steps of all optimizers."""
    norms: list[tuple[int, float]] = field(default_factory=list)
    norm_stride: int = 1


@dataclass
class History:
    """All that the ledger knows of one process."""

    steps: int = 0
    """Those that were examined."""
    complete: bool = False
    """The program ran to its own end."""
    losses: dict[tuple[Site, Opts, Opts], LossHistory] = field(default_factory=dict)
    last_loss: LossHistory | None = None
    optimizers: dict[Opt, OptimizerHistory] = field(default_factory=dict)
    step_sources: dict[tuple[Opt, Site, frozenset[Source]], StepSources] = field(default_factory=dict)
    unowned: dict[LossHistory, Counter[Param]] = field(default_factory=dict)
    """How often each loss has written the gradient of a parameter that no optimizer had."""
    reads: Counter[Param] = field(default_factory=Counter)
    hooked: set[Param] = field(default_factory=set)
    """Their gradient is taken during the backward, as FSDP does with gathered weights."""
    manual_updates: Counter[Param] = field(default_factory=Counter)
    patterns: int = 0
    overflowed: bool = False
    """Some records were dropped to keep memory bounded."""

    def of(self, opt: Opt) -> OptimizerHistory:
        if opt not in self.optimizers:
            self.optimizers[opt] = OptimizerHistory()
        return self.optimizers[opt]

    def add_pattern(self, table: dict[K, T], key: K, record: T) -> T:
        """Keep the record of something not seen before, if the table has room. A full trace follows it."""
        self.patterns += 1
        if len(table) < _MOST_PATTERNS:
            table[key] = record
        else:
            self.overflowed = True
        return record

    def keeps_reading(self, param: Param) -> bool:
        """The program's own code has read its gradient more than once."""
        return self.reads[param] > 1

    def updates_by_hand(self, param: Param) -> bool:
        """The program changes it without an optimizer that the probes can see."""
        return self.manual_updates[param] > 0


def held_by(opts: Iterable[Opt]) -> set[Param]:
    return {param for opt in opts for param in opt.params}


def owners_of(params: Iterable[Param]) -> Opts:
    return frozenset().union(*{param.owners for param in params})
