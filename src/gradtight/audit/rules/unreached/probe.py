"""An optimizer's parameter groups, which show what the program means to train."""

from gradtight.audit.observer.probe import LiveStep, Probe
from gradtight.audit.observer.registry import params_of
from gradtight.audit.rules.unreached import Groups


class GroupsProbe(Probe):
    def step_ready(self, step: LiveStep) -> None:
        groups = step.call.optimizer.param_groups
        if len(groups) > 1 and step.event and step.event.traced and step.owner.opt.steps.bit_count() <= 1:
            find = self.observed.registry.find
            moving = [params_of(filter(None, map(find, group["params"]))) for group in groups if group.get("lr")]
            self.observed.emit(Groups(step.owner.opt, moving))
