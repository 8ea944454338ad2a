"""One batch on its way through an Engine's phases."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.autograd.steps import now
from gradtight.training.nests import copy_nest
from gradtight.training.phase import Phase
from gradtight.training.phases.frozen import Frozen
from gradtight.training.phases.kept import Kept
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
        self._kept = Kept(has_microbatches=len(parts.batches) > 1)
        self._to_come: list[Core] = []
        self._is_whole = len(parts.batches) == 1 and parts.size > 0
        self._shared = self._forward_for(_sharers(phases), setup.precision)

    def run(self, phase: Phase, later: Sequence[Phase], notify: Notify | None) -> Update | None:
        """Take the phase's gradient over all parts, and step. None if its loss skips it."""
        core, self._to_come = phase.updater._core, [each.updater._core for each in later]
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
            update = self._step(phase, forward, tally, notify) if tally else None
        core.stepper.mend_buffers(True if update is None else update.loss)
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
        with self._setup.checking_buffers() if buffers else nullcontext():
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
        setup, core, part_began = self._setup, phase.updater._core, now()
        precision = phase.precision or setup.precision
        arguments, others, retain = [self._parts.batches[index]], setup.others[core], False
        if forward is not None:
            outputs, in_graph, retain = forward.outputs_for(index, core, later)
            is_foreign = precision != setup.precision and phase.forward == "shared"
            arguments.append(widened(outputs) if is_foreign else outputs)
            if in_graph:  # these stay as they were: a checkpoint must recompute what it computed
                others = others - in_graph
        # The networks in a generator's loss are its judges. Any other loss may run one for a later phase to use.
        if forward is None or not forward.trains(index, core):
            others = others.intersection(*(setup.others[each] for each in self._to_come))
        with Frozen(others):
            loss_began = now()
            if (loss := setup.compute(phase.loss, arguments, precision)) is None:
                return False
            self._kept.check(loss, core, part_began)
            for each in self._to_come:
                if not others <= setup.others[each]:
                    self._kept.note_frozen(each, phase.name, loss_began)
            tally.add(loss, self._parts.fractions[index], retain_graph=retain)
        if forward is not None and not retain:
            forward.spend(index, core)
        return True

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
