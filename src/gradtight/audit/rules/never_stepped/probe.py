"""Optimizers that no backward reaches, of which no other event tells."""

from gradtight.audit.observer.probe import LiveStep, Probe
from gradtight.audit.rules.never_stepped import YetToStep


class WaitingProbe(Probe):
    def step_ready(self, step: LiveStep) -> None:
        # Another optimizer's second step comes after a whole iteration, in which every network has had its chance.
        if step.owner.opt.steps != 1:
            return
        for owner in list(self.observed.registry.owners.values()):
            if owner.opt.made is None:  # it is older than the audit, as one of a notebook's earlier cells is
                continue
            tensors = (leaf.tensor() for leaf in owner.leaves)
            if not owner.opt.steps and any(tensor is not None and tensor.requires_grad for tensor in tensors):
                self.observed.emit(YetToStep(owner.opt))
