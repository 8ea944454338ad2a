"""One check for each stage of a step, and the order in which they are asked."""

from gradtight.diff.comparison import Difference
from gradtight.diff.pair import Pair
from gradtight.diff.stages.gradient import check_gradient
from gradtight.diff.stages.hyperparameters import check_hyperparameters
from gradtight.diff.stages.inputs import check_inputs
from gradtight.diff.stages.loss import check_loss
from gradtight.diff.stages.schedule import check_schedule
from gradtight.diff.stages.weights import check_update, check_weights


def first_difference(pair: Pair) -> Difference | None:
    if early := check_schedule(pair) or check_weights(pair):
        return early
    # Some differences count only if they have an effect, so the later stages are looked at first.
    gradient = check_gradient(pair)
    update = check_update(pair)
    loss = check_loss(pair, had_effect=bool(gradient))
    inputs = check_inputs(pair, had_effect=bool(loss or gradient))
    return inputs or loss or gradient or check_hyperparameters(pair, had_effect=bool(update)) or update
