"""The weights before a step, and after it."""

import math

from gradtight.diff.compare.comparison import Difference
from gradtight.diff.compare.pair import Match, Pair, Side
from gradtight.diff.compare.tolerance import close, typical_weight
from gradtight.diff.compare.wording import ROUNDING, count, explain, share, some, times
from gradtight.diff.format.fingerprint import Fingerprint, equal, factor, gap, minus


def check_weights(pair: Pair) -> Difference | None:
    if unmatched := _check_unmatched(pair):
        return unmatched
    a, b = pair.a.step.weights, pair.b.step.weights
    layout = pair.a.step.layout
    zeros = (i for i, j in pair.matches if a[i].norm == 0 == b[j].norm)
    pair.memory.from_zero.update((layout.name, layout.names[index]) for index in zeros)
    differing = _differing(pair, a, b)
    if not differing:
        return None
    first = differing[0]
    found = explain([(a[i], b[j]) for i, j in differing], math.prod(layout.shapes[first[0]]))
    message = f"before the step, {subject(pair, differing)} is {found.text}; {_history(pair, differing)}"
    return pair.difference("weights", message, differing, factor=found.factor)


def check_update(pair: Pair) -> Difference | None:
    differing = _differing(pair, pair.a.step.updates, pair.b.step.updates)
    if not differing:
        return None
    what, ratio = _movement(pair, differing)
    message = f"{subject(pair, differing)} {what}; {_cause_of_update(pair, differing[0])}"
    return pair.difference("update", message, differing, factor=ratio)


def subject(pair: Pair, differing: list[Match]) -> str:
    """The first parameter's name, and how far the difference reaches."""
    total = len(pair.matches)
    if total == 1:
        return pair.name(differing[0])
    if len(differing) == total:
        return f"{pair.name(differing[0])} (all {total:,} parameters differ)"
    verb = "differs" if len(differing) == 1 else "differ"
    return f"{pair.name(differing[0])} ({len(differing):,} of {total:,} parameters {verb})"


def _differing(pair: Pair, a: list[Fingerprint], b: list[Fingerprint]) -> list[Match]:
    layout = pair.a.step.layout
    unequal = [(i, j) for i, j in pair.matches if not equal(a[i], b[j])]
    if not (unequal and pair.rtol):
        return unequal
    typical = typical_weight(a, layout.shapes)
    differing = []
    for i, j in unequal:
        key = layout.name, layout.names[i]
        floor = typical * math.sqrt(math.prod(layout.shapes[i])) if key in pair.memory.from_zero else 0.0
        if close(a[i], b[j], pair.rtol, floor):
            continue
        if key in pair.memory.noise:
            pair.note(f"the values of {layout.names[i]}, which {layout.name} moves by rounding noise")
        else:
            differing.append((i, j))
    return differing


def _check_unmatched(pair: Pair) -> Difference | None:
    trained = {side.name: _unmatched(pair, place, side) for place, side in enumerate(pair.sides)}
    parts = [
        f"only {run} trains {some([f'{name} {list(shape)}' for name, shape in found.items()])}"
        for run, found in trained.items()
        if found
    ]
    if not parts:
        return None
    a, b = (count(len(side.step.weights), "parameter") for side in pair.sides)
    message = f"the optimizer holds {a} in a and {b} in b, which do not line up: {'; '.join(parts)}"
    return pair.difference("weights", message, names=[*trained["a"], *trained["b"]])


def _unmatched(pair: Pair, place: int, side: Side) -> dict[str, tuple[int, ...]]:
    """The parameters that only this side trains. Frozen ones, which a port may leave out, are only noted."""
    step = side.step
    alone = sorted(set(range(len(step.weights))) - {match[place] for match in pair.matches})
    idle = [i for i in alone if step.gradients[i] is None and equal(step.weights[i], step.updates[i])]
    if idle:
        names = some([step.layout.names[index] for index in idle])
        pair.note(f"{names}: only in {side.name}'s {step.layout.name}, and without a gradient there")
    return {step.layout.names[i]: step.layout.shapes[i] for i in sorted(set(alone) - set(idle))}


def _history(pair: Pair, differing: list[Match]) -> str:
    a, b = (sorted(weight.hash for weight in side.step.weights) for side in pair.sides)
    if a == b:
        return "the optimizers hold the same tensors in another order, and parameters are paired by position"
    changed = [
        side.name
        for side, index in zip(pair.sides, differing[0], strict=True)
        if side.past and not equal(side.past.updates[index], side.step.weights[index])
    ]
    if changed:
        where = "both runs" if len(changed) == 2 else f"{changed[0]} only"
        return f"something changed it after this optimizer's last step, in {where}"
    if new := _rebuilt(pair):
        return f"{new} has made its optimizer anew, so look at how the weights were restored"
    return "this is the optimizer's first step, so look at the seed, the initialisation or the checkpoint"


def _movement(pair: Pair, differing: list[Match]) -> tuple[str, float | None]:
    a, b = pair.a.step, pair.b.step
    i, j = differing[0]
    for side, index in ((pair.b, j), (pair.a, i)):
        if equal(side.step.weights[index], side.step.updates[index]):
            return f"does not move in {side.name}", None
    if not (a.updates[i].finite and b.updates[j].finite) or gap(a.updates[i], b.updates[j]) < ROUNDING / 10:
        return f"ends the step {explain([(a.updates[i], b.updates[j])], 1).text}", None
    moves = [(minus(a.updates[i], a.weights[i]), minus(b.updates[j], b.weights[j])) for i, j in differing]
    # Moves have no exact norm, and six projections of a few unrelated ones may well look proportional.
    if ratio := factor(moves, slack=1e-3):
        return f"takes a step that is {times(ratio)}", ratio
    return f"takes a step that differs by about {share(gap(*moves[0]))} of its length", None


def _cause_of_update(pair: Pair, first: Match) -> str:
    if pair.a.step.skipped != pair.b.step.skipped:
        return f"the scaler of {'a' if pair.a.step.skipped else 'b'} skipped the step"
    if pair.replayed:
        return "the step ran as a CUDA graph: run it eagerly to see its inputs, losses and gradients"
    agreed = "agree within --rtol" if pair.rtol else "are equal"
    cause = f"weights, gradients and hyperparameters {agreed}, so the optimizer's state differs"
    if new := _rebuilt(pair):
        return f"{cause}: {new} has made its optimizer anew"
    a, b = (
        side.step.hyperparameters[side.step.layout.groups[index]] for side, index in zip(pair.sides, first, strict=True)
    )
    if lone := sorted(a.keys() ^ b.keys()):
        return f"{cause}, or it matters that only one run sets {some(lone)}"
    return f"{cause} (its moments or step count), or its code does"


def _rebuilt(pair: Pair) -> str | None:
    new = [side.name for side in pair.sides if side.past is None]
    return new[0] if len(new) == 1 else None
