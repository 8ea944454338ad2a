"""One batch on its way through an Engine's phases."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.nests import copy_nest
from gradtight.training.phase import Phase
from gradtight.training.phases.frozen import Frozen
from gradtight.training.phases.microbatches import Parts
from gradtight.training.phases.precision import Precision, autocast, widened
from gradtight.training.phases.setup import Setup
from gradtight.training.phases.shared import SharedForward
from gradtight.training.update.core import Core, Update
from gradtight.training.update.stepper import Notify, show
from gradtight.training.update.tally import Lone, Tally


class BatchRun:
    def __init__(self, setup: Setup, parts: Parts, phases: Sequence[Phase]) -> None:
        self._setup, self._parts = setup, parts
        self._is_whole = len(parts.batches) == 1 and parts.size > 0
        self._shared = self._forward_for(_sharers(phases), setup.precision)

    def run(self, phase: Phase, later: Sequence[Phase], notify: Notify | None) -> Update | None:
        """Take the phase's gradient over all parts, and step. None if its loss skips it."""
        core = phase.updater._core
        sharers = _sharers(later)
        forward, users_after = self._shared, sharers
        if phase.forward == "fresh":
            if self._shared and sharers:
                self._shared.run_all()
            forward, users_after = self._forward_for([core], phase.precision or self._setup.precision), []
        if self._is_whole and not notify and (lone := core.lone()):
            has_loss = self._add_part(lone, 0, phase, forward, users_after)
            update = core.step_on(lone.grads, lone.figures) if has_loss else None
        else:
            tally = self._tally(phase, forward, users_after)
            if self._shared and sharers:
                self._shared.before_step(core, sharers)
            update = tally and self._step(phase, forward, tally, notify)
        if update and update.stepped and self._shared and sharers:
            self._shared.changed |= core.stepper.record.changed
        return update

    def _step(self, phase: Phase, forward: SharedForward | None, tally: Tally, notify: Notify | None) -> Update:
        core = phase.updater._core
        core.add_to_window(tally, self._parts.size, weighted=False)
        closure = [self._closure(phase, forward, tally)] if core.needs_closure else []
        return core.step_if_full(notify, *closure)

    def _tally(self, phase: Phase, forward: SharedForward | None, later: Sequence[Core]) -> Tally | None:
        tally = phase.updater._core.tally()
        buffers = self._setup.buffer_state() if len(self._parts.batches) > 1 else None
        for index in range(len(self._parts.batches)):
            if buffers and index:
                buffers.restore()
            if not self._add_part(tally, index, phase, forward, later):
                return None
        return tally

    def _add_part(
        self, tally: Tally | Lone, index: int, phase: Phase, forward: SharedForward | None, later: Sequence[Core]
    ) -> bool:
        """A function of its own, so that a part's activations are gone before the next part's are made."""
        setup, core = self._setup, phase.updater._core
        precision = phase.precision or setup.precision
        arguments, others, retain = [self._parts.batches[index]], setup.others[core], False
        if forward is not None:
            outputs, in_graph, retain = forward.outputs_for(index, core, later)
            is_foreign = precision != setup.precision and phase.forward == "shared"
            arguments.append(widened(outputs) if is_foreign else outputs)
            if in_graph:  # these stay as they were: a checkpoint must recompute what it computed
                others = others - in_graph
        with Frozen(others):
            loss = setup.compute(phase.loss, arguments, precision)
            if loss is not None:
                terms = tally.add(loss, self._parts.fractions[index], retain_graph=retain)
                if forward is None:
                    core.stepper.health.check_terms(terms)
        if loss is not None and forward is not None and not retain:
            forward.spend(index, core)
        return loss is not None

    def _closure(self, phase: Phase, forward: SharedForward | None, first: Tally) -> Callable[[], Tensor]:
        """For LBFGS and its like. They begin by asking for the loss at the present weights, which is at hand."""
        layout, share, at_hand = first.layout, self._parts.size, [first]

        def closure() -> Tensor:
            if at_hand:
                return at_hand.pop().loss_over_ranks(share)
            if forward is not None:
                forward.changed.update(map(id, layout.leaves()))
            if (tally := self._tally(phase, forward, [])) is None:
                raise GradtightError(f"The loss of phase {phase.name!r} returned None in the middle of a step.")
            show(layout.parameters, layout.reduce(tally.gradients(share)[0]))
            return tally.loss_over_ranks(share)

        return closure

    def _forward_for(self, users: Sequence[Core], precision: Precision) -> SharedForward | None:
        setup, batches = self._setup, self._parts.batches
        if (function := setup.forward) is None:
            return None

        as_given: dict[int, Any] = {}  # a forward may replace entries of its batch, and a replay must not see that

        def forward(index: int) -> Any:
            batch = batches[index]
            if index in as_given:
                batch = copy_nest(as_given[index])
            elif len(batches) > 1:
                as_given[index] = copy_nest(batch)
            with autocast(precision, setup.device):
                return function(batch)

        return SharedForward(forward, len(batches), users, setup)


def _sharers(phases: Sequence[Phase]) -> list[Core]:
    return [phase.updater._core for phase in phases if phase.forward == "shared"]
