"""One check for each stage of a step, and the order in which they are asked."""

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Pair
from gradtight.diff.compare.stages.gradient import check_gradient
from gradtight.diff.compare.stages.hyperparameters import check_hyperparameters
from gradtight.diff.compare.stages.inputs import check_inputs
from gradtight.diff.compare.stages.loss import check_loss
from gradtight.diff.compare.stages.schedule import check_schedule
from gradtight.diff.compare.stages.weights import check_update, check_weights


def first_difference(pair: Pair) -> Difference | None:
    if early := check_schedule(pair) or check_weights(pair):
        return early
    # Some differences count only if they have an effect, so the later stages are looked at first.
    gradient = check_gradient(pair)
    update = check_update(pair)
    loss = check_loss(pair, had_effect=bool(gradient))
    inputs = check_inputs(pair, had_effect=bool(loss or gradient))
    return inputs or loss or gradient or check_hyperparameters(pair, had_effect=bool(update)) or update
