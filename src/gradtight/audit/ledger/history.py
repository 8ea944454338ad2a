"""What the ledger has learnt from a run: tallies of what repeats, whose size does not grow with its length."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Generic, Literal, NamedTuple, TypeVar

from gradtight.audit.events import NanOrigin, NonFiniteWeights, Opt, Param, Schedule, StaleWeights, StopGradient, Term
from gradtight.probe.sites import Site

Opts = frozenset[Opt]


@dataclass
class Losing:
    """How often a loss's gradient was cleared unused, and before which of the optimizer's steps."""

    first: int
    last: int
    site: Site | None
    count: int = 0
    steps: int = 1


@dataclass(eq=False)
class Loss:
    """All the backward passes from one place that write into the same optimizers' parameters."""

    site: Site
    name: str | None
    writes: Opts
    turn: Opts = frozenset()
    """Where one line in a loop serves several optimizers by turns: whose turn has just ended."""
    count: int = 0
    used: Counter[Opt] = field(default_factory=Counter)
    used_at_once: Counter[Opt] = field(default_factory=Counter)
    """Stepped on before any other backward."""
    primed: Counter[Opt] = field(default_factory=Counter)
    """That optimizer, and no other, was cleared between the last backward and this one, and nobody stepped."""
    looked: Counter[Opt] = field(default_factory=Counter)
    """The program's own code has fetched its gradient before any step did: to log it, or to use it."""
    handed_on: bool = False
    """After such a look, the program has written a gradient or a weight, so the look may have had an effect."""
    kept: bool = False
    """The program has taken its gradient out of `.grad` and held on to it."""
    lost: dict[Opt, Losing] = field(default_factory=dict)
    """Cleared without a step or a look."""
    dropped: dict[Opt, Losing] = field(default_factory=dict)
    """Cleared without a step."""
    ignored: dict[Opt, Losing] = field(default_factory=dict)
    """Out of `.grad` during a step, and put back afterwards."""
    nonzero: set[Opt] = field(default_factory=set)
    measured: bool = False
    for_input: bool = False
    """The program has taken an input's gradient after it."""
    failed: bool = False
    scaled: bool = False
    caller: int | None = None
    """The line that tells it from another loss of the same name."""
    # The rest is known from close looks only.
    walked: int = 0
    traced: int = 0
    made: Site | None = None
    order: set[tuple[Opt, Opt]] = field(default_factory=set)
    after: dict[Opt, set[Param]] = field(default_factory=dict)
    on_both: set[tuple[Opt, Opt]] = field(default_factory=set)
    scores: set[Opt] = field(default_factory=set)
    solo: set[Param] = field(default_factory=set)
    measuring: set[Param] = field(default_factory=set)
    first_layers: Counter[Param] = field(default_factory=Counter)
    differentiated: set[Param] = field(default_factory=set)
    meetings: set[Opts] = field(default_factory=set)
    shares: set[Site] = field(default_factory=set)
    sums: Counter[Site] = field(default_factory=Counter)
    on_data: bool = False
    tapped: bool = False
    reached: set[Param] = field(default_factory=set)
    unblocked: set[Param] = field(default_factory=set)
    cuts: dict[StopGradient, set[Param]] = field(default_factory=dict)
    flat: dict[StopGradient, set[Param]] = field(default_factory=dict)
    terms: dict[tuple[Site, StopGradient, Opts], "Repeat[Term]"] = field(default_factory=dict)
    stale: dict[tuple[str, Site], "Repeat[StaleWeights]"] = field(default_factory=dict)
    scaled_penalty: "Repeat[tuple[Site, float]] | None" = None
    work: dict[Opts, float] = field(default_factory=dict)

    @property
    def read(self) -> Counter[Opt]:
        """The looks that count as a use. One that changes no gradient and no weight is logging, however it is spelt."""
        return self.looked if self.handed_on else Counter()

    @property
    def feeds(self) -> Opts:
        """The optimizers that step on it as a rule, not just once in a while."""
        most = max(self.used.values(), default=0)
        return frozenset(opt for opt, count in self.used.items() if 4 * count >= most)

    @property
    def label(self) -> str:
        if self.name:
            return f"{self.name} (line {self.caller})" if self.caller else self.name
        site = self.made if self.made and self.site.in_library and self.made.line.user else self.site
        return f"the loss at line {self.caller or site.line.number}"

    def passes_through(self, opt: Opt) -> bool:
        frozen = (params for cut, params in self.cuts.items() if cut.how == "frozen")
        return opt in self.writes or any(not params.isdisjoint(opt.params) for params in (self.reached, *frozen))


T = TypeVar("T")


@dataclass
class Repeat(Generic[T]):
    """Something seen in close looks. `since` is how many chances there had been before."""

    example: T
    since: int
    count: int = 0


class Part(NamedTuple):
    """One ingredient of a step's gradient. Without a loss, the program put it there by hand."""

    loss: Loss | None
    state: Literal["fresh", "stale", "second-hand"]
    """Unused so far; used by this optimizer before; used by another that shares the parameters."""


@dataclass(eq=False)
class Mix:
    """All the steps of one optimizer, from one place, on the same ingredients."""

    opt: Opt
    site: Site
    params: dict[Part, set[Param]]
    count: int = 0
    shares: dict[Part, list[float]] = field(default_factory=lambda: defaultdict(list))
    """Each part's norm over the sum of the parts' norms, in the steps that were measured."""
    cosines: list[float] = field(default_factory=list)
    """Between the parts, where there are two."""


@dataclass
class Idle:
    """A run of steps in which a trainable parameter has had no gradient."""

    steps: int = 0
    traced: int = 0
    ran: int = 0
    """In how many of the traced ones it took part in a forward."""


@dataclass(eq=False)
class Course:
    """What one optimizer has done."""

    steps: int = 0
    unexamined: int = 0
    """Further steps, which repeated a known pattern and were only counted."""
    skipped: int = 0
    skipped_in_a_row: int = 0
    empty: int = 0
    empty_in_a_row: int = 0
    site: Site | None = None
    cleared: Site | None = None
    clears: int = 0
    trainable: frozenset[Param] = frozenset()
    trained: set[Param] = field(default_factory=set)
    idle: dict[Param, Idle] = field(default_factory=dict)
    longest_idle: Counter[Param] = field(default_factory=Counter)
    last_loss: Loss | None = None
    follows: Counter[Loss] = field(default_factory=Counter)
    """The last backward before each step."""
    preceded: Counter[Loss] = field(default_factory=Counter)
    """All the backward passes between any optimizer's step and one of its own."""
    waiting: Counter[Loss] = field(default_factory=Counter)
    """The backward passes that have written its gradients since its last step."""
    longest_wait: int = 0
    first_step: int = 0
    last_step: int = 0
    """Both counted in the steps of all optimizers."""
    norms: list[tuple[int, float]] = field(default_factory=list)
    norm_stride: int = 1
    non_finite: "NonFinite | None" = None
    culprit: NanOrigin | None = None
    searches: bool = False
    """It evaluates the loss several times in a step, and so finds its own step length."""


@dataclass
class NonFinite:
    step: int
    site: Site
    loss: Loss | None
    params: frozenset[Param]
    culprit: NanOrigin | None
    order: int
    count: int = 0


@dataclass(eq=False)
class Clipping:
    """All the clips from one place over the same optimizers' gradients in the same state."""

    site: Site
    given: Opts
    """Whose parameters it was given."""
    fresh: Opts
    spent: Opts
    """Whose gradients it covered after they had been stepped on."""
    params: frozenset[Param]
    covered: set[Param]
    """The parameters that had gradient."""
    by_norm: bool
    count: int = 0
    bit: int = 0
    measured: int = 0
    served: Counter[Opt] = field(default_factory=Counter)
    """Steps that it clipped."""
    late: Counter[Opt] = field(default_factory=Counter)
    early: Counter[tuple[Opt, Loss]] = field(default_factory=Counter)
    partial: Counter[tuple[Opt, Loss]] = field(default_factory=Counter)
    """It shortened a sum that the same loss then went on adding to."""
    missed: Counter[Opt] = field(default_factory=Counter)
    """Unclipped steps that came next."""


@dataclass
class Misscaled:
    opt: Opt
    loss: Loss
    site: Site
    at_clip: bool
    applied: float
    factor: float
    unscales: tuple[Site, ...]
    limit: float
    """A clip's, when the factor was as above."""
    count: int = 0
    asked: bool = False
    """The program has asked for the scale between the backward and the clip."""
    follows: bool | None = None
    """Whether the limit has moved with the scale; None while the scale has stood still."""


@dataclass
class Scheduling:
    born: int
    """The step at which it was made."""
    ticks: int = 0
    site: Site | None = None
    idle_ticks: int = 0
    """The last ticks in a row without a step of its optimizer before them."""
    driven_steps: int = 0
    last_tick: int = 0


@dataclass
class Use:
    site: Site
    call: Site | None
    returned: bool


@dataclass
class History:
    steps: int = 0
    complete: bool = False
    """The program ran to its own end."""
    losses: dict[tuple[Site, Opts, Opts], Loss] = field(default_factory=dict)
    courses: dict[Opt, Course] = field(default_factory=dict)
    mixes: dict[tuple[Opt, Site, frozenset[Part]], Mix] = field(default_factory=dict)
    clippings: dict[object, Clipping] = field(default_factory=dict)
    misscaled: dict[object, Misscaled] = field(default_factory=dict)
    schedules: dict[Schedule, Scheduling] = field(default_factory=dict)
    orphans: dict[Loss, Counter[Param]] = field(default_factory=dict)
    """How often each loss has written the gradient of a parameter that no optimizer had."""
    read: Counter[Param] = field(default_factory=Counter)
    hooked: set[Param] = field(default_factory=set)
    """Their gradient is taken during the backward, as FSDP does with gathered weights."""
    moved: Counter[Param] = field(default_factory=Counter)
    uses: dict[Param, Use] = field(default_factory=dict)
    ruin: NonFiniteWeights | None = None
    """The first weights to turn NaN or Inf, if no step had used such a gradient by then."""
    scale_asked: bool = False
    epochs_begun: int = 0
    epochs_finished: int = 0
    overflowed: bool = False
    """Some tallies were dropped to keep memory bounded."""

    def course(self, opt: Opt) -> Course:
        if opt not in self.courses:
            self.courses[opt] = Course()
        return self.courses[opt]

    def taken(self, param: Param) -> bool:
        """The program's own code keeps fetching its gradient."""
        return self.read[param] > 1

    def by_hand(self, param: Param) -> bool:
        """The program updates it without an optimizer that the probes can see."""
        return self.moved[param] > 0
