"""Fingerprints of a rank's gradients and weights, to be compared with other ranks'."""

import os
from weakref import WeakSet

from torch import Tensor, distributed
from torch.nn.parallel import DistributedDataParallel

from gradtight._torch.unwrapping import is_shard
from gradtight.audit.events import Opt
from gradtight.audit.observer.probe import LiveStep, Observed, Probe
from gradtight.audit.observer.registry import gradient_of
from gradtight.audit.rules.rank_drift import ReplicaFound, ReplicaSample
from gradtight.probe.values import extremes, fingerprint

# Ranks usually part at once. Later steps get four samples for each doubling of the run.
_EVERY_STEP_UNTIL = 32
# An inner loop may make an optimizer for each sample.
_MOST_OPTIMIZERS = 64
_SHARDED = "the graph of sharded parameters, and so dead-term, stale-graph, stale-cast, rank-drift and some leaks"


class ReplicaProbe(Probe):
    """It sends nothing between ranks: a collective of its own could meet one of the program's."""

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._found: set[Opt] = set()
        self._sharded = False
        self._wrappers: WeakSet[DistributedDataParallel] = WeakSet()
        observed.hooks.around(DistributedDataParallel, "__init__", lambda ddp, *_, **__: self._wrappers.add(ddp))

    def step_ready(self, step: LiveStep) -> None:
        opt = step.owner.opt
        if step.call.skipped or step.call.rounds > 1 or not _is_sampled(opt.steps):
            return
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        tensors = [leaf.tensor() for leaf in step.owner.leaves]
        tensors = [None if tensor is None or is_shard(tensor) else tensor for tensor in tensors]
        self._sharded |= any(tensor is None for tensor in tensors)
        if opt not in self._found:
            if len(self._found) >= _MOST_OPTIMIZERS:
                return
            self._found.add(opt)
            job = f"{os.environ.get('MASTER_PORT')}/{distributed.get_world_size()}"
            groups = self._groups()
            constant = [tensor is None or len(set(extremes(tensor))) == 1 for tensor in tensors]
            self.observed.emit(ReplicaFound(opt, step.call.site, job, [groups.get(id(t)) for t in tensors], constant))
        gradients = [None if tensor is None else gradient_of(tensor) for tensor in tensors]
        self.observed.emit(ReplicaSample(opt, opt.steps, _fingerprints(gradients), _fingerprints(tensors)))

    def unchecked(self) -> list[str]:
        return [_SHARDED] if self._sharded else []

    def _groups(self) -> dict[int, list[int]]:
        """The ranks of each wrapped parameter, by its id."""
        groups = {}
        for wrapper in self._wrappers:
            if hasattr(wrapper, "reducer"):  # its `__init__` has not failed
                ranks = distributed.get_process_group_ranks(wrapper.process_group)
                named = wrapper.module.named_parameters()
                groups.update({id(p): ranks for name, p in named if name not in wrapper.parameters_to_ignore})
        return groups


def _is_sampled(step: int) -> bool:
    if step <= _EVERY_STEP_UNTIL:
        return True
    last_power_of_two = 1 << step.bit_length() - 1
    return step % (last_power_of_two // 4) == 0


def _fingerprints(tensors: list[Tensor | None]) -> list[float | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]
