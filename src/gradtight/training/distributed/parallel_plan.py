"""How an Updater's parameters are spread over ranks, and the one reduction that follows from it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtight._torch.distributed import disarm
from gradtight.errors import GradtightError
from gradtight.training.autograd.backward import Gradients
from gradtight.training.autograd.graph import Graph
from gradtight.training.discovery import describe
from gradtight.training.distributed import ddp
from gradtight.training.distributed.fsdp import Sharded
from gradtight.training.distributed.rank_group import RankGroup
from gradtight.training.distributed.roll_call import all_ranks_call
from gradtight.training.distributed.wrappers import Holder, Wrappers
from gradtight.training.dtensors import is_shard, whole
from gradtight.training.gradients import add_into


class ParallelPlan:
    """Sorts parameters into replicated, sharded and loose ones, which are in no wrapper but are averaged too."""

    def __init__(self, parameters: Sequence[Tensor], owner: str, wrappers: Wrappers) -> None:
        self.parameters, self.owner, self.wrappers = parameters, owner, wrappers
        own = set(parameters)
        self._themselves = dict(zip(parameters, parameters, strict=True))
        if any(not own.isdisjoint(each.parameters()) for each in wrappers.flattened):
            raise GradtightError(f"{owner} cannot train under FSDP1. Use torch.distributed.fsdp.fully_shard.")
        self._holder: dict[Tensor, Holder] = {}
        for holder in wrappers.holders():
            self._holder |= dict.fromkeys(own.intersection(holder.parameters()), holder)
        self._holders = list(dict.fromkeys(self._holder[each] for each in parameters if each in self._holder))
        self._replicated = [each for each in self._holders if not isinstance(each, Sharded)]
        self._sharded = [each for each in self._holders if isinstance(each, Sharded)]
        self.is_sharded = bool(self._sharded)
        if any(wrapper.static_graph for wrapper in self._replicated):
            raise GradtightError(
                f"{owner}: DDP with static_graph=True reduces in whichever backward comes first. Leave it out; "
                "an Updater needs neither it nor find_unused_parameters."
            )
        self.has_wrappers = bool(wrappers.holders())
        self.group = RankGroup()
        groups = _rank_groups(self._holders)
        if len(groups) > 1:
            raise GradtightError(f"{owner} has networks on different sets of ranks. Give each an Updater.")
        if groups and groups[0].size > 1:
            self.join(groups[0])

    def join(self, group: RankGroup) -> None:
        """From now on, train together with these ranks."""
        self.group = group
        loose = [each for each in self.parameters if each not in self._holder]
        if any(is_shard(each) for each in loose):
            raise GradtightError(f"{self.owner} has DTensor parameters outside any fully_shard. Shard them too.")
        wide = (each.detach().cpu().double() for each in loose)  # MPS has no float64
        sums = group.all_gather([(each.sum().item(), each.abs().sum().item()) for each in wide])
        if unequal := [each for each, *values in zip(loose, *sums, strict=True) if len(set(values)) > 1]:
            raise GradtightError(
                f"{self.owner}: {describe(unequal)} must be the same on all ranks, but no wrapper has made it so. "
                "Put it in a module that DDP wraps, or seed all ranks alike before making it. For a copy of each "
                "rank's own, give DDP a process group of that one rank."
            )

    def join_wrapped_ranks(self) -> None:
        """Parameters in no wrapper, such as a temperature, are averaged over the ranks of the process's wrappers."""
        if self._holders or self.group.size > 1:
            return
        groups = [each for each in _rank_groups(self.wrappers.holders()) if each.size > 1]
        if len(groups) > 1:
            raise GradtightError(
                f"{self.owner} has no parameter in a DDP or FSDP2 module, and this process has such modules on "
                "different sets of ranks. Wrap its network too, for the ranks that are to train it together."
            )
        size = sum(each.numel() for each in self.parameters)
        if groups and all_ranks_call(groups[0], self.owner, str(size)):
            self.join(groups[0])

    def leaves(self) -> dict[Tensor, Tensor]:
        """From each tensor that stands for a parameter in a graph, to the parameter."""
        if not self._sharded:
            return self._themselves
        twins = {parameter: twin for each in self._sharded for parameter, twin in each.twins().items()}
        return self._themselves | {twins[each]: each for each in self.parameters if each in twins}

    @contextmanager
    def unreduced(self, graphs: Sequence[Graph]) -> Iterator[None]:
        """Keep DDP and FSDP2 from reducing anything in the backwards over these graphs."""
        # A reentrant checkpoint runs a whole backward of its own, which also reaches other Updaters' networks.
        armed = self.wrappers.replicated if any(graph.reentrant for graph in graphs) else self._replicated
        for wrapper in armed:
            disarm(wrapper)
        roots = {twin: each for each in self.wrappers.sharded for twin in each.twins().values()}
        # Holding may gather weights, so the order must be the same on all ranks.
        visible = [*self._sharded, *(roots[leaf] for graph in graphs for leaf in graph.leaves if leaf in roots)]
        hidden = [roots[leaf] for graph in graphs for leaf in graph.all_leaves() if leaf in roots]
        parted = self._ranks_part_ways(graphs)
        with ExitStack() as stack:
            for each in dict.fromkeys([*visible, *hidden]):
                gathered = each in visible and (parted or each.is_differentiated_twice())
                stack.enter_context(each.holding_gradients(gathered=gathered))
            yield

    def _ranks_part_ways(self, graphs: Sequence[Graph]) -> bool:
        """Whether their backwards pass through different sharded modules, each of which would wait for the others."""
        if not self._sharded:
            return False
        reached = tuple(tuple(leaf in graph.leaves for leaf in self.leaves()) for graph in graphs)
        return len(set(self.group.all_gather(reached))) > 1

    def by_parameter(self, found: Gradients) -> Gradients:
        """Whole gradients by parameter, from those of `leaves`. A term on the weights reaches the shards themselves."""
        grads: Gradients = {}
        for leaf, parameter in self.leaves().items():
            if leaf in found:
                add_into(grads, {parameter: whole(found[leaf]) if leaf is parameter else found[leaf]})
        for each in self._sharded:
            each.widen(grads)
        return grads

    def reduce(self, grads: Gradients) -> Gradients:
        """The mean over the ranks, for each parameter that has a gradient on any of them."""
        if self.group.size == 1 and not self._sharded:
            return grads
        by_holder: dict[Any, Gradients] = {holder: {} for holder in (*self._holders, None)}
        for parameter, grad in self._completed(grads).items():
            by_holder[self._holder.get(parameter)][parameter] = grad
        for wrapper in self._replicated:
            ddp.average(by_holder[wrapper], wrapper)
        for each in self._sharded:
            by_holder[each] = each.reduce(by_holder[each])
        self.group.average(list(by_holder[None].values()))
        return {parameter: grad for part in by_holder.values() for parameter, grad in part.items()}

    def _completed(self, grads: Gradients) -> Gradients:
        """The same keys on all ranks, in the same order: zeros where only another rank reached a parameter."""
        mine = {index: grads[each].is_sparse for index, each in enumerate(self.parameters) if each in grads}
        theirs = self.group.all_gather(mine)
        completed = {}
        for index in sorted(set().union(*theirs)):
            parameter = self.parameters[index]
            grad = grads.get(parameter)
            is_sparse = all(each.get(index, True) for each in theirs)
            if grad is None:
                grad = _zeros(parameter, is_sparse)
            completed[parameter] = grad if is_sparse else grad.to_dense()
        return completed


def _rank_groups(holders: Sequence[Holder]) -> list[RankGroup]:
    """One for each set of ranks."""
    groups = (each.rank_group() if isinstance(each, Sharded) else RankGroup(each.process_group) for each in holders)
    return list({group.ranks: group for group in groups}.values())


def _zeros(parameter: Tensor, is_sparse: bool) -> Tensor:
    if is_sparse:
        return parameter.new_zeros(()).expand(parameter.shape).to_sparse(1)
    if is_shard(parameter):
        return torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
    return torch.zeros_like(parameter)
