"""One check for each stage of a step, and the order in which they are asked."""

from collections.abc import Callable, Collection

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Pair
from gradtight.diff.compare.stages.gradient import check_gradient
from gradtight.diff.compare.stages.hyperparameters import check_hyperparameters
from gradtight.diff.compare.stages.inputs import check_inputs
from gradtight.diff.compare.stages.loss import check_loss
from gradtight.diff.compare.stages.schedule import check_schedule
from gradtight.diff.compare.stages.weights import check_update, check_weights


def first_difference(pair: Pair, skip: Collection[str] = ()) -> Difference | None:
    def check(stage: str, how: Callable[..., Difference | None], *had_effect: object) -> Difference | None:
        is_hidden = pair.replayed and stage not in ("weights", "update")
        return None if stage in skip or is_hidden else how(pair, *map(bool, had_effect))

    if schedule := check_schedule(pair):
        return schedule
    if weights := check("weights", check_weights):
        return weights
    if pair.replayed:
        pair.note("the inputs, losses, gradients and settings of steps that ran as a CUDA graph, but not their weights")
    # Some differences count only if they have an effect, so the later stages are looked at first.
    gradient = check("gradient", check_gradient)
    update = check("update", check_update)
    loss = check("loss", check_loss, gradient)
    inputs = check("input", check_inputs, loss or gradient)
    return inputs or loss or gradient or check("hyperparameters", check_hyperparameters, update) or update
