"""Pair the module calls of two runs by their values and weights, as a port renames, nests and wraps its modules."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from gradtight.diff.compare.tolerance import close
from gradtight.diff.format.fingerprint import SKETCH_NOISE, Fingerprint
from gradtight.diff.format.steps import ModuleCall, Value, Zoom


@dataclass(eq=False)
class Call:
    seen: ModuleCall
    order: int
    is_current: bool
    """It was made for the step that differs, and not for one of the steps before."""
    leaves: list["Call"] = field(default_factory=list)
    """The innermost calls within it. It has none if it is one."""
    root: int = 0
    gradients: dict[int, list[Fingerprint]] = field(default_factory=dict)
    """By output, what that step's backwards brought."""
    previous: "Call | None" = None
    partner: "Call | None" = None


def calls_of(zooms: Sequence[Zoom]) -> list[Call]:
    """In the order in which they returned. The last of `zooms` is the step that differs."""
    calls: dict[int, Call] = {}
    for zoom in zooms:
        for seen in zoom.calls:
            calls[seen.number] = Call(seen, len(calls), zoom is zooms[-1], root=seen.number)
    _nest(calls)
    for number, place, gradient in zooms[-1].gradients:
        if number in calls:
            calls[number].gradients.setdefault(place, []).append(gradient)
    kept = _without_validation(calls)
    leaves = [call for call in kept if not call.leaves]
    for previous, call in pairwise(leaves):
        call.previous = previous
    trained = {call.root for call in kept if call.gradients}
    for call in kept:
        call.is_current = call.is_current or call.root in trained
    return kept


def _nest(calls: dict[int, Call]) -> None:
    nested = [(call, calls[call.seen.outer]) for call in calls.values() if call.seen.outer in calls]
    for call, outer in reversed(nested):
        call.root = outer.root
    for call, outer in nested:
        outer.leaves += call.leaves or [call]


def _without_validation(calls: dict[int, Call]) -> list[Call]:
    """A network that runs in eval mode without autograd and also trains is being validated. A teacher does not."""
    trained = {call.seen.weights[0] for call in calls.values() if call.seen.weights and call.seen.tracked}
    roots = {call.root for call in calls.values() if call.seen.weights and call.seen.weights[0] in trained}
    validations = {root for root in roots if not (calls[root].seen.tracked or calls[root].seen.training)}
    return [call for call in calls.values() if call.root not in validations]


class Index:
    """Finds the calls that have a tensor, by its norm first, as a recurrent network makes thousands."""

    def __init__(self, calls: Iterable[Call], values: Callable[[ModuleCall], Sequence[Value]], rtol: float) -> None:
        self._rtol = rtol
        entries = [(_norm(value), value, call) for call in calls for value in values(call.seen)]
        self._entries = sorted(entries, key=lambda entry: entry[0])
        self._norms = [entry[0] for entry in self._entries]

    def having(self, values: Sequence[Value]) -> list[Call]:
        """Those with any of these, in their order."""
        found: dict[int, Call] = {}
        for value in values:
            reach = 1 - (self._rtol or SKETCH_NOISE)
            low, high = bisect_left(self._norms, _norm(value) * reach), bisect_right(self._norms, _norm(value) / reach)
            found |= {call.order: call for _, other, call in self._entries[low:high] if same(value, other, self._rtol)}
        return [found[order] for order in sorted(found)]


def _norm(value: Value) -> float:
    return value.fingerprint.size if value.fingerprint.finite else math.inf


def same(a: Value, b: Value, rtol: float) -> bool:
    return math.prod(a.shape) == math.prod(b.shape) and close(a.fingerprint, b.fingerprint, rtol)


def agree(a: Sequence[Value], b: Sequence[Value], rtol: float) -> bool:
    """One run may pass its arguments in another order, or return more."""
    fewer, more = sorted((a, b), key=len)
    return all(any(same(value, other, rtol) for other in more) for value in fewer)


def pair_leaves(ours: list[Call], theirs: list[Call], rtol: float) -> None:
    """Give innermost calls their partners, by the surest signs first."""
    by_input, by_weights = Index(theirs, lambda call: call.inputs, rtol), Index(theirs, lambda call: call.weights, rtol)

    def same_input(call: Call) -> list[Call]:
        return [each for each in by_input.having(call.seen.inputs) if agree(call.seen.inputs, each.seen.inputs, rtol)]

    def same_layer(call: Call) -> list[Call]:
        return [each for each in by_weights.having(call.seen.weights) if each.seen.size == call.seen.size]

    def twins(call: Call) -> list[Call]:
        alike = [each for each in same_input(call) if _is_alike(call, each)]
        return [each for each in alike if agree(call.seen.outputs, each.seen.outputs, rtol)]

    def same_layer_and_input(call: Call) -> list[Call]:
        layers = same_layer(call)
        return [each for each in same_input(call) if each in layers]

    def same_layer_and_batch(call: Call) -> list[Call]:
        layers = same_layer(call)
        # Fewer calls of another size are the same samples in other batches, more likely than a fault.
        regrouped = len(layers) != len(own_weights.having(call.seen.weights))
        return [each for each in layers if not regrouped or _elements(each) == _elements(call)]

    def same_input_alone(call: Call) -> list[Call]:
        return [each for each in same_input(call) if _is_alike(call, each) or not (call.seen.size or each.seen.size)]

    def same_place(call: Call) -> list[Call]:
        each = following.get(call.previous and call.previous.partner) if not call.seen.size else None
        is_placed = call.previous is None or call.previous.partner
        return [each] if each and is_placed and _is_alike(call, each) and _elements(each) == _elements(call) else []

    own_weights = Index(ours, lambda call: call.weights, rtol)
    following = {call.previous: call for call in theirs}
    # A loop may repeat a forward that an Engine makes once, so a twin can serve several calls.
    _pair(ours, twins, shared=True)
    for candidates in (same_layer_and_input, same_input_alone, same_layer_and_batch, same_place):
        _pair(ours, candidates, shared=False)


def _pair(calls: list[Call], candidates: Callable[[Call], list[Call]], shared: bool) -> None:
    # A call that trains chooses before one that is only logged.
    for call in sorted(calls, key=lambda call: not call.gradients):
        if call.partner is None and (found := [each for each in candidates(call) if shared or not each.partner]):
            call.partner = min(found, key=lambda each: _unlikeness(call, each))
            call.partner.partner = call.partner.partner or call


def _unlikeness(a: Call, b: Call) -> tuple[bool, ...]:
    return (
        bool(a.gradients) != bool(b.gradients),
        b.partner is not None,
        a.seen.kind != b.seen.kind,
        a.is_current != b.is_current,
        a.seen.tracked != b.seen.tracked,
    )


def _is_alike(a: Call, b: Call) -> bool:
    return a.seen.kind == b.seen.kind and a.seen.size == b.seen.size


def _elements(call: Call) -> list[int]:
    return [math.prod(value.shape) for value in call.seen.inputs[:1]]
