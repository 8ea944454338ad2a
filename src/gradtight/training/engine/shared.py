"""One forward of a batch, and what each phase gets to see of it."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

from gradtight._torch.pytree import map_tensors, tensors_in
from gradtight.errors import GradtightError
from gradtight.training import buffers, calls
from gradtight.training.autograd.graph import Graph
from gradtight.training.autograd.staleness import weights_crossed
from gradtight.training.engine.microbatches.buffers import ModuleState, PartBuffers
from gradtight.training.engine.replay import as_at_first, refuse_link, swapped
from gradtight.training.engine.setup import Setup
from gradtight.training.rng import preserved, set_states
from gradtight.training.updater.buffer_guard import unseen_modules
from gradtight.training.updater.core import Core

# Up to this many Updaters each look through the forward's whole graph. More look only behind their own outputs.
FEW_USERS = 8


@dataclass
class _Part:
    """What is kept of a part's first forward."""

    outputs: Any  # with their graph; None if that has been let go
    values: Any  # detached, but with requires_grad as it was
    random_states: dict[str, Any]
    leaves: set[Tensor]
    sources: list[int]  # the outputs that others come from; a penalty between them needs the graph
    crossed: dict[Core, set[int]]  # the ids of the weights that each Updater's gradient passes through, its own too
    trainers: list[int]  # the places, among the forward's users, of those that cross any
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
        self._networks: set[nn.Module] = set()
        self._first_buffers: dict[nn.Module, ModuleState] = {}
        self._first_weights: dict[Tensor, Tensor] = {}
        self._has_followers = False
        self.changed: set[int] = set()  # the ids of the weights that have been stepped since

    def outputs_for(
        self, index: int, user: Core, later: Sequence[Core], part_buffers: PartBuffers | None
    ) -> tuple[Any, set[Tensor], bool]:
        """The outputs, the leaves in their graph, and whether a `later` user needs that graph retained."""
        part = self._parts[index] if index < len(self._parts) else self._run_first()
        outputs = part.outputs
        if self._part_count > 1:
            part.outputs = None
        if not part.crossed[user]:
            if part.sources and outputs is not None:
                return outputs, part.leaves, False
            return _cut_outputs(part), set(), False
        is_faithful = part.serves(user, self.changed)
        if outputs is None or part.is_spent or not is_faithful:
            return self._run_again(index, part_buffers if is_faithful else None), part.leaves, False
        retain = bool(later) and part.outputs is not None and self._is_needed(part, later, _about_to_change(user))
        return outputs, part.leaves, retain

    def trains(self, index: int, user: Core) -> bool:
        """Whether the user has parameters in the forward."""
        return bool(self._parts[index].crossed[user])

    def spend(self, index: int, user: Core) -> None:
        """The user's backward has not retained its graph."""
        part = self._parts[index]
        part.is_spent = part.is_spent or part.serves(user, self.changed)

    def run(self, index: int) -> None:
        """Run a part outside any phase, unless it has run."""
        if index == len(self._parts):
            part = self._run_first()
            if self._part_count > 1:
                part.outputs = None

    def before_step(self, stepping: Core, later: Sequence[Core]) -> None:
        """Secure what `later` users must see of the weights as they are now."""
        if self._part_count == 1:
            return
        ids = _about_to_change(stepping)
        if not any(self._is_needed(part, later, ids) for part in self._parts):
            return
        self._secure_followers()
        if not ids:
            return
        layout = stepping.layout
        if not layout.is_sharded:  # all of them: the forward may read them where no graph shows it, under no_grad
            self._secure(layout.parameters)
        elif any(not part.leaves.isdisjoint(layout.leaves()) for part in self._parts):
            raise GradtightError(
                f"{stepping.owner} steps sharded weights that a later phase's microbatches need as they were. "
                'Give that phase forward="fresh", or leave out microbatches.'
            )

    def _is_needed(self, part: _Part, later: Sequence[Core], about_to_change: set[int]) -> bool:
        """Whether one of the `later` users, which are the last of all, could use this part's graph."""
        places = takewhile((len(self._users) - len(later)).__le__, reversed(part.trainers))
        users = map(self._users.__getitem__, places)
        return any(part.serves(user, self.changed) and part.serves(user, about_to_change) for user in users)

    def _secure(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight not in self._first_weights:
                self._first_weights[weight] = weight.detach().clone()

    def _secure_followers(self) -> None:
        """A callback may move a target network after a step.

        Such a network is no larger than those that are trained. A larger one is a frozen teacher, and too dear to copy:
        if that changes, the replay's check refuses.
        """
        if self._has_followers or self._setup.has_shards:
            return
        self._has_followers = True
        trained = self._setup.trained
        for network in self._networks:
            weights = [each for each in network.parameters() if each not in trained]
            if weights and _size(weights) <= _size(trained):
                self._secure(weights)

    def _note_network(self, network: nn.Module, *_: object) -> None:
        self._networks.add(network)
        self._note_buffers(buffers.modules_with_buffers(network))

    def _note_buffers(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._first_buffers:
                self._first_buffers[module] = ModuleState(module)

    def _run_first(self) -> _Part:
        random_states = self._draws.note()
        if self._part_count == 1:
            outputs = self._forward(0)
        else:
            self._note_buffers(unseen_modules())
            with calls.watching(self._note_network):
                outputs = self._forward(len(self._parts))
        graph = Graph(tensors := tensors_in(outputs))
        leaves = graph.all_leaves()
        if len(self._users) <= FEW_USERS:
            crossed = {user: _crossed(graph, leaves, user.layout.leaves()) for user in self._users}
        else:
            crossed = _crossed_by_many(tensors, self._users)
        trainers = [place for place, user in enumerate(self._users) if crossed[user]]
        values = map_tensors(lambda each: _cut(each.clone() if _is_a_weight(each) else each), outputs)
        self._parts.append(_Part(outputs, values, random_states, leaves, _sources(graph, tensors), crossed, trainers))
        return self._parts[-1]

    def _run_again(self, index: int, faithful: PartBuffers | None) -> Any:
        """On the same random numbers. A microbatch's faithful run has the first one's buffers and weights too."""
        with ExitStack() as stack:
            stack.enter_context(preserved(self._draws.generators))
            set_states(self._draws.generators, self._parts[index].random_states)
            if faithful:
                stack.enter_context(faithful.replaying(self._first_buffers))
                stack.enter_context(swapped(self._first_weights))
            outputs = self._forward(index)
        return as_at_first(outputs, self._parts[index].values) if faithful else outputs


def _sources(graph: Graph, outputs: list[Tensor]) -> list[int]:
    if len(outputs) < 2 or not graph.uses_any(outputs) or any(map(_is_a_weight, outputs)):
        return []
    return [place for place, output in enumerate(outputs) if graph.uses_any([output])]


def _cut_outputs(part: _Part) -> Any:
    outputs = map_tensors(_cut, part.values)
    if part.sources:
        tensors = tensors_in(outputs)
        for place in part.sources:
            others = [weakref.ref(each) for each in tensors if each.requires_grad and each is not tensors[place]]
            tensors[place].register_hook(partial(refuse_link, others))
    return outputs


def _crossed_by_many(outputs: list[Tensor], users: Sequence[Core]) -> dict[Core, set[int]]:
    behind = defaultdict(list)
    for output in outputs:
        for leaf in Graph([output]).all_leaves():
            behind[leaf].append(output)
    crossed = {}
    for user in users:
        own = user.layout.leaves()
        graph = Graph({output for leaf in own for output in behind[leaf]})
        crossed[user] = _crossed(graph, graph.all_leaves(), own)
    return crossed


def _size(weights: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))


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
