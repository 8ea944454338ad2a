"""One entry of an Engine's schedule, as data."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from gradtight.errors import GradtightError
from gradtight.training import options
from gradtight.training.engine.precision import Precision
from gradtight.training.updater.loss import AnyLoss
from gradtight.training.updater.updater import Updater

Forward = Literal["shared", "fresh"]


@dataclass(eq=False)
class Phase:
    """`updater` minimises `loss(batch, outputs)`, or `loss(batch)` in an Engine that has no forward.

    Args:
        loss: returns what `Updater.minimize` takes. None skips the phase, on all ranks if on one.
        every, start: run on steps start, start + every, and so on. This never rescales the loss.
        when: a further condition, `when(step)`, asked when the phase's turn comes.
        forward: "shared" sees the values of the batch's one forward; "fresh" runs the forward anew.
        precision: for this phase's loss and fresh forward, in place of the Engine's.
    """

    name: str
    updater: Updater
    loss: Callable[..., AnyLoss | None]
    _: KW_ONLY
    every: int = 1
    start: int = 0
    when: Callable[[int], bool] | None = None
    forward: Forward = "shared"
    precision: Precision | None = None

    def __post_init__(self) -> None:
        owner = f"Phase {self.name!r}"
        if not isinstance(self.updater, Updater):
            raise GradtightError(f"{owner} was given a {type(self.updater).__name__}. Wrap it: gt.Updater(optimizer).")
        if not callable(self.loss):
            raise GradtightError(f"{owner}: loss must be a function of the batch, not a {type(self.loss).__name__}.")
        if not (self.when is None or callable(self.when)):
            raise GradtightError(f"{owner}: when must be a function of the step, not a {type(self.when).__name__}.")
        options.check_count(owner, "every", self.every)
        options.check_count(owner, "start", self.start, least=0)
        options.check_choice(owner, "forward", self.forward, Forward)
        if self.precision is not None:
            options.check_choice(owner, "precision", self.precision, Precision)

    def is_scheduled(self, step: int) -> bool:
        return step >= self.start and (step - self.start) % self.every == 0
