"""Is it the same optimizer that steps?"""

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Pair
from gradtight.diff.compare.tolerance import close
from gradtight.diff.compare.wording import count


def check_schedule(pair: Pair) -> Difference | None:
    if not another_optimizer(pair):
        return None
    a, b = (f"{s.step.layout.name} ({count(len(s.step.weights), 'parameter')})" for s in pair.sides)
    return pair.difference("schedule", f"another optimizer steps: {a} in a, but {b} in b")


def another_optimizer(pair: Pair) -> bool:
    """Optimizers are told apart by their weights and history, as a port renames and rebuilds them."""
    a, b = pair.a.step, pair.b.step
    if pair.a.past and pair.a.past.partner() is b.layout:
        return False
    # Vectors often start as all zeros or all ones, in any network.
    telling = [(i, j) for i, j in pair.matches if len(a.layout.shapes[i]) > 1 and a.weights[i].size]
    if any(close(a.weights[i], b.weights[j], pair.rtol) for i, j in telling or pair.matches):
        return False
    if pair.a.past and pair.b.past:
        return True
    if a.layout.name == b.layout.name:
        return False
    if any(side.past and side.past.partner() for side in pair.sides):
        return True
    # At first sight, twin networks in another order look like one network under another seed.
    renamed = a.layout.name not in pair.memory.optimizers["b"] or b.layout.name not in pair.memory.optimizers["a"]
    return a.layout.shapes != b.layout.shapes or not renamed
