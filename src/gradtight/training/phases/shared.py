"""One forward of a batch, and what each phase gets to see of it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from gradtight.errors import GradtightError
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import weights_crossed
from gradtight.training.generators import preserved, set_states
from gradtight.training.nests import map_tensors, tensors_in
from gradtight.training.phases.buffers import BufferState
from gradtight.training.phases.replay import refuse_if_unlike, swapped
from gradtight.training.phases.setup import Setup
from gradtight.training.update.core import Core


@dataclass
class _Part:
    """What is kept of a part's first forward."""

    outputs: Any  # with their graph; None if that has been let go
    values: Any  # detached, but with requires_grad as it was
    random_states: dict[str, Any]
    leaves: set[Tensor]
    is_linked: bool  # one output comes from another, and a penalty between them needs the graph
    crossed: dict[Core, set[int]]  # the ids of the weights that each Updater's gradient passes through, its own too
    is_spent: bool = False

    def serves(self, user: Core, changed: set[int]) -> bool:
        """Whether the user needs this graph, and could use it with those weights changed."""
        return bool(self.crossed[user]) and changed.isdisjoint(self.crossed[user])


class SharedForward:
    """Runs `forward(index)` once for each part, and again only for a phase that cannot use the graph it left.

    With one part the graph is kept for the phases that need it. With several, only values are kept, and the graph is
    made again from the same random numbers, buffers and weights.
    """

    def __init__(self, forward: Callable[[int], Any], part_count: int, users: Sequence[Core], setup: Setup) -> None:
        self._forward, self._part_count, self._users = forward, part_count, users
        self._setup, self._draws = setup, setup.draws()
        self._parts: list[_Part] = []
        self._first_buffers: BufferState | None = None
        self._first_weights: dict[Tensor, Tensor] = {}
        self.changed: set[int] = set()  # the ids of the weights that have been stepped since

    def outputs_for(self, index: int, user: Core, later: Sequence[Core]) -> tuple[Any, set[Tensor], bool]:
        """The outputs, the leaves in their graph, and whether a `later` user needs that graph retained."""
        part = self._parts[index] if index < len(self._parts) else self._run_first()
        outputs = part.outputs
        if self._part_count > 1:
            part.outputs = None
        if not part.crossed[user]:
            if part.is_linked and outputs is not None:
                return outputs, part.leaves, False
            return map_tensors(_cut, part.values), set(), False
        is_faithful = part.serves(user, self.changed)
        if outputs is None or part.is_spent or not is_faithful:
            return self._run_again(index, is_faithful), part.leaves, False
        retain = bool(later) and any(part.serves(each, self.changed | _about_to_change(user)) for each in later)
        return outputs, part.leaves, retain and part.outputs is not None

    def trains(self, index: int, user: Core) -> bool:
        """Whether the user has parameters in the forward."""
        return bool(self._parts[index].crossed[user])

    def spend(self, index: int, user: Core) -> None:
        """The user's backward has not retained its graph."""
        part = self._parts[index]
        part.is_spent = part.is_spent or part.serves(user, self.changed)

    def run_all(self) -> None:
        """Run the parts that have not run yet, outside any phase."""
        while len(self._parts) < self._part_count:
            with self._first_buffers.replayed() if self._first_buffers else nullcontext():
                part = self._run_first()
            if self._part_count > 1:
                part.outputs = None

    def before_step(self, stepping: Core, later: Sequence[Core]) -> None:
        """Secure what `later` users must see of the weights as they are now."""
        self.run_all()
        if self._part_count == 1 or not (ids := _about_to_change(stepping)):
            return
        if not any(part.serves(each, self.changed | ids) for each in later for part in self._parts):
            return
        layout = stepping.layout
        if not layout.is_sharded:  # all of them: the forward may read them where no graph shows it, under no_grad
            self._first_weights = {each: each.detach().clone() for each in layout.parameters} | self._first_weights
        elif any(not part.leaves.isdisjoint(layout.leaves()) for part in self._parts):
            raise GradtightError(
                f"{stepping.owner} steps sharded weights that a later phase's microbatches need as they were. "
                'Give that phase forward="fresh", or leave out microbatches.'
            )

    def _run_first(self) -> _Part:
        if self._part_count > 1 and not self._parts:
            self._first_buffers = self._setup.buffer_state()
        random_states = self._draws.note()
        outputs = self._forward(len(self._parts))
        graph = Graph(tensors := tensors_in(outputs))
        leaves = graph.all_leaves()
        crossed = {user: _crossed(graph, leaves, user.layout.leaves()) for user in self._users}
        values = map_tensors(lambda each: _cut(each.clone() if _is_a_weight(each) else each), outputs)
        is_linked = len(tensors) > 1 and graph.uses_any(tensors) and not any(map(_is_a_weight, tensors))
        self._parts.append(_Part(outputs, values, random_states, leaves, is_linked, crossed))
        return self._parts[-1]

    def _run_again(self, index: int, is_faithful: bool) -> Any:
        """On the same random numbers. A faithful run has the first one's buffers and weights too."""
        with ExitStack() as stack:
            stack.enter_context(preserved(self._draws.generators))
            set_states(self._draws.generators, self._parts[index].random_states)
            if is_faithful and self._first_buffers:
                stack.enter_context(self._first_buffers.replayed())
                stack.enter_context(swapped(self._first_weights))
            outputs = self._forward(index)
        if is_faithful and self._first_buffers and not self._setup.replay_is_checked:
            refuse_if_unlike(outputs, self._parts[index].values)
            self._setup.replay_is_checked = True
        return outputs


def _crossed(graph: Graph, leaves: set[Tensor], own: Mapping[Tensor, Tensor]) -> set[int]:
    reached = leaves.intersection(own)
    return set(map(id, weights_crossed(graph, own) if 0 < len(reached) < len(leaves) else reached))


def _about_to_change(user: Core) -> set[int]:
    return set(map(id, user.layout.leaves())) if user.closes_window else set()


def _is_a_weight(tensor: Tensor) -> bool:
    """An output that is a parameter, or a view of one, would change with its step."""
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor
