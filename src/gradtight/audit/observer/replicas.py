"""Fingerprints of a rank's gradients and weights, to be compared with other ranks' when all have ended."""

import os
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from gradtight.audit.events import Opt
from gradtight.audit.observer.probe import LiveStep, Observed, Probe
from gradtight.audit.observer.registry import Owner, gradient_of
from gradtight.probe.sites import Site
from gradtight.probe.values import extremes, fingerprint

_EVERY_STEP_UNTIL = 32
_MOST_OPTIMIZERS = 64
_SHARDED = "the graph of sharded parameters, and so dead-term, stale-graph, stale-cast, rank-drift and some leaks"


@dataclass
class Samples:
    """Each list follows the optimizer's parameters, with None for one that is sharded or has no gradient."""

    site: Site
    groups: list[list[int] | None]
    """The ranks that a DistributedDataParallel keeps each parameter equal among."""
    constant: list[bool]
    gradients: dict[int, list[float | None]] = field(default_factory=dict)
    weights: dict[int, list[float | None]] = field(default_factory=dict)
    """Before the step of that number."""


class Replicas(Probe):
    """It sends nothing between ranks: a collective of its own could meet one of the program's."""

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self.samples: dict[Opt, Samples] = {}
        self.job = ""
        self.sharded = False
        self._wrappers: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
        observed.hooks.around(
            DistributedDataParallel, "__init__", lambda wrapper, *_, **__: self._wrappers.add(wrapper)
        )

    def step_ready(self, step: LiveStep) -> None:
        if not step.call.skipped and step.call.rounds == 1:
            self._sample(step.owner, step.call.site)

    def unchecked(self) -> list[str]:
        return [_SHARDED] if self.sharded else []

    def _sample(self, owner: Owner, site: Site) -> None:
        step = owner.opt.steps
        # After the first steps, four samples for each doubling of the run.
        if step > _EVERY_STEP_UNTIL and step % (1 << step.bit_length() - 3):
            return
        if not (distributed.is_available() and distributed.is_initialized()):
            return
        tensors = [None if _is_sharded(tensor := leaf.tensor()) else tensor for leaf in owner.leaves]
        self.sharded |= any(tensor is None for tensor in tensors)
        weights = [None if tensor is None else fingerprint(tensor) for tensor in tensors]
        if owner.opt not in self.samples:
            if len(self.samples) >= _MOST_OPTIMIZERS:
                return
            self.job = f"{os.environ.get('MASTER_PORT')}/{distributed.get_world_size()}"
            groups = self._groups()
            constant = [t is None or len(set(extremes(t))) == 1 for t in tensors]
            self.samples[owner.opt] = Samples(site, [groups.get(id(t)) for t in tensors], constant)
        gradients = [None if tensor is None else gradient_of(tensor) for tensor in tensors]
        samples = self.samples[owner.opt]
        samples.gradients[step] = [None if gradient is None else fingerprint(gradient) for gradient in gradients]
        samples.weights[step] = weights

    def _groups(self) -> dict[int, list[int]]:
        groups = {}
        for wrapper in self._wrappers:
            if hasattr(wrapper, "reducer"):
                ranks = distributed.get_process_group_ranks(wrapper.process_group)
                named = wrapper.module.named_parameters()
                groups.update({id(p): ranks for name, p in named if name not in wrapper.parameters_to_ignore})
        return groups


def _is_sharded(tensor: Any) -> bool:
    if hasattr(tensor, "placements"):
        return True
    # Private: how the first FSDP marks its shards.
    return tensor is None or hasattr(tensor, "_fsdp_flattened") or hasattr(tensor, "_is_flat_param")
