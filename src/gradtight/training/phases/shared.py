"""One forward of a batch, and what each phase gets to see of it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import weights_crossed
from gradtight.training.generators import get_states, preserved, set_states
from gradtight.training.nests import map_tensors, tensors_in
from gradtight.training.phases.buffers import BufferState
from gradtight.training.phases.setup import Setup
from gradtight.training.update.core import Core


@dataclass(eq=False)
class _Run:
    """Outputs whose graph is alive, and the ids of the weights that have been stepped since they were made."""

    outputs: Any
    changed: set[int] = field(default_factory=set)


@dataclass
class _Part:
    """What is kept of a part's first forward."""

    values: Any  # detached, but with requires_grad as it was
    random_states: dict[str, Any]
    leaves: set[Tensor]
    crossed: dict[Core, set[int]]  # the ids of the weights that each Updater's gradient passes through, its own too
    runs: list[_Run]


class SharedForward:
    """Runs `forward(index)` once for each part, and again only for a phase that cannot use the graph it left.

    With one part the graph is kept for the phases that need it. With several, only values are kept, and the graph is
    made again from the same random numbers, buffers and weights.
    """

    def __init__(
        self,
        forward: Callable[[int], Any],
        part_count: int,
        users: Sequence[Core],
        setup: Setup,
    ) -> None:
        self._forward, self._part_count, self._users = forward, part_count, users
        self._setup, self._generators = setup, setup.generators()
        self._parts: list[_Part] = []
        self._changed: set[int] = set()
        self._first_buffers: BufferState | None = None
        self._first_weights: dict[Tensor, Tensor] = {}

    def outputs_for(self, index: int, user: Core, later: Sequence[Core]) -> tuple[Any, set[Tensor], bool]:
        """The outputs, the leaves in their graph, and whether a `later` user needs that graph retained."""
        part = self._parts[index] if index < len(self._parts) else self._run_first()
        crossed = part.crossed[user]
        if not crossed:
            if self._part_count > 1:
                part.runs.clear()
            return map_tensors(_cut, part.values), set(), False
        run = next((run for run in part.runs if run.changed.isdisjoint(crossed)), None) or self._run_again(
            index, crossed
        )
        doomed = run.changed | (_ids(user) if later and user.closes_window else set())
        retain = self._part_count == 1 and any(
            part.crossed[each] and doomed.isdisjoint(part.crossed[each]) for each in later
        )
        if not retain:
            part.runs.remove(run)
        return run.outputs, part.leaves, retain

    def before_step(self, stepping: Core, later: Sequence[Core]) -> None:
        """Secure what `later` users must see of the weights as they are now."""
        self.run_all()
        if self._part_count == 1 or not stepping.closes_window:
            return
        ids = _ids(stepping)
        if not any(part.crossed[each] and ids.isdisjoint(part.crossed[each]) for each in later for part in self._parts):
            return
        layout = stepping.layout()
        if not layout.is_sharded:  # the forward may also read them where no graph shows it, as under no_grad
            self._first_weights |= {
                each: each.detach().clone() for each in layout.parameters if each not in self._first_weights
            }
        elif any(not part.leaves.isdisjoint(layout.leaves()) for part in self._parts):
            raise GradtightError(
                f"{stepping.owner} steps sharded weights that a later phase's microbatches need as they were. "
                'Give that phase forward="fresh", or leave out microbatches.'
            )

    def note_change(self, ids: set[int]) -> None:
        self._changed |= ids
        for part in self._parts:
            for run in part.runs:
                run.changed |= ids

    def run_all(self) -> None:
        """Run the parts that have not run yet, outside any phase."""
        while len(self._parts) < self._part_count:
            with ExitStack() as stack:
                if self._first_buffers is not None:
                    stack.enter_context(self._first_buffers.replayed())
                part = self._run_first()
            if self._part_count > 1:
                part.runs.clear()

    def _run_first(self) -> _Part:
        if self._part_count > 1 and not self._parts:
            self._first_buffers = self._setup.buffer_state()
        random_states = get_states(self._generators)
        outputs = self._forward(len(self._parts))
        graph = Graph(tensors_in(outputs))
        leaves = graph.all_leaves()
        crossed = {user: _crossed(graph, leaves, user.layout().leaves()) for user in self._users}
        self._parts.append(_Part(map_tensors(_cut, outputs), random_states, leaves, crossed, [_Run(outputs)]))
        return self._parts[-1]

    def _run_again(self, index: int, crossed: set[int]) -> _Run:
        part = self._parts[index]
        with ExitStack() as stack:
            stack.enter_context(preserved(self._generators))
            set_states(self._generators, part.random_states)
            if self._first_buffers is not None and self._changed.isdisjoint(crossed):
                stack.enter_context(self._first_buffers.replayed())
                stack.enter_context(_swapped(self._first_weights))
            part.runs.append(_Run(self._forward(index)))
        return part.runs[-1]


def _crossed(graph: Graph, leaves: set[Tensor], own: Mapping[Tensor, Tensor]) -> set[int]:
    reached = leaves.intersection(own)
    return set(map(id, weights_crossed(graph, own) if 0 < len(reached) < len(leaves) else reached))


def _ids(user: Core) -> set[int]:
    return set(map(id, user.layout().leaves()))


def _cut(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_() if tensor.requires_grad else tensor


@contextmanager
def _swapped(weights: dict[Tensor, Tensor]) -> Iterator[None]:
    present = {parameter: parameter.data for parameter in weights}

    def install(values: dict[Tensor, Tensor]) -> None:
        for parameter, value in values.items():
            parameter.data = value
        torch.clear_autocast_cache()

    install(weights)
    try:
        yield
    finally:
        install(present)
