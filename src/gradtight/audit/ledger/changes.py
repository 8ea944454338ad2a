"""The ledger's own events: what an observed event has meant for the gradients. Rules subscribe to either sort."""

from typing import NamedTuple

from gradtight.audit.events import Backward, Clip, GradientSample, GraphSummary, Opt, OptimizerStep, Param
from gradtight.audit.ledger.contributions import Contribution
from gradtight.audit.ledger.history import LossHistory


class GraphWalked(NamedTuple):
    """A backward of this loss has run in a full trace, or has failed."""

    loss: LossHistory
    graph: GraphSummary
    sample: GradientSample | None


class GradientWritten(NamedTuple):
    """A backward has made these contributions, which are about to be added to what is in `.grad`."""

    backward: Backward
    loss: LossHistory
    contributions: list[Contribution]


class GradientClipped(NamedTuple):
    """Not told of a clip that only measures the norm."""

    clip: Clip
    contributions: list[Contribution]


class GradientUsed(NamedTuple):
    """A step is using these contributions. They and the history do not count it yet."""

    step: OptimizerStep
    contributions: list[Contribution]


class GradientCleared(NamedTuple):
    """Nothing is left in this optimizer's `.grad`, or nothing is known of what is."""

    opt: Opt


class Forgotten(NamedTuple):
    """The ledger has dropped its records of something that was freed. A rule with a table of its own does so too."""

    thing: Opt | Param
