"""One batch on its way through an Engine's phases."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from gradtight._torch.pytree import copy_containers
from gradtight.errors import GradtightError
from gradtight.training.autograd.steps import now
from gradtight.training.engine.closure import Closure
from gradtight.training.engine.frozen import Frozen, thawing_on_error
from gradtight.training.engine.microbatches.buffers import PartBuffers
from gradtight.training.engine.microbatches.cutting import Parts
from gradtight.training.engine.microbatches.kept import Kept
from gradtight.training.engine.microbatches.stashes import Stashes
from gradtight.training.engine.phase import Phase
from gradtight.training.engine.precision import Precision, autocast, widened
from gradtight.training.engine.setup import Setup
from gradtight.training.engine.shared import SharedForward
from gradtight.training.updater.accumulator import Lone, Tally
from gradtight.training.updater.core import Core, Update
from gradtight.training.updater.stepper import Notify


class BatchRun:
    def __init__(self, setup: Setup, parts: Parts, phases: Sequence[Phase]) -> None:
        self._setup, self._parts = setup, parts
        self._kept = Kept(has_microbatches=len(parts.batches) > 1)
        self._phases, self._position = phases, 0
        self._to_come: list[Core] = []
        self._is_whole = len(parts.batches) == 1 and parts.size > 0
        self._sharers = [phase.updater._core for phase in phases if phase.forward == "shared"]
        self._sharers_so_far = list(accumulate(phase.forward == "shared" for phase in phases))
        self._shared = self._forward_for(self._sharers, setup.precision)
        self._has_run_shared = False
        self._buffers: PartBuffers | None = None  # during a pass over microbatches
        if len(parts.batches) > 1:
            self._stashes = Stashes(parts.sizes)
            setup.find_unnamed_networks()

    def run(self, position: int, notify: Notify | None) -> Update | None:
        """Take the gradient of the phase at this position over all parts, and step. None if its loss skips it."""
        phase, self._position = self._phases[position], position
        core, sharers = phase.updater._core, self._sharers[self._sharers_so_far[position] :]
        if self._setup.freezes:
            self._to_come = [each.updater._core for each in self._phases[position + 1 :]]
        forward, users_after = self._shared, sharers
        if phase.forward == "fresh":
            if self._shared and sharers and not self._has_run_shared:
                self._over_parts(self._shared.run, None)
                self._has_run_shared = True
            forward, users_after = self._forward_for([core], phase.precision or self._setup.precision), []
        else:
            self._has_run_shared = True
        if self._is_whole and not notify and not core.stepper.takes_closure and (lone := core.lone()):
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
        if not (core.needs_closure or core.stepper.takes_closure):
            return core.step_if_full(notify)
        evaluate = partial(self._tally_again, phase, forward)
        return core.step_if_full(notify, Closure(core, tally, self._parts.size, evaluate))

    def _tally(self, phase: Phase, forward: SharedForward | None, later: Sequence[Core]) -> Tally | None:
        tally, has_loss = phase.updater._core.tally(), True

        def add(index: int) -> None:
            nonlocal has_loss
            if has_loss:
                has_loss = self._add_part(tally, index, phase, forward, later)
            elif forward and later:  # they need all of its parts
                forward.run(index)

        self._over_parts(add, phase.loss)
        return tally if has_loss else None

    def _tally_again(self, phase: Phase, forward: SharedForward | None) -> Tally:
        """At weights that the optimizer has moved in the middle of its step."""
        torch.clear_autocast_cache()
        if forward is not None:
            forward.changed.update(map(id, phase.updater._core.layout.leaves()))
        if (tally := self._tally(phase, forward, [])) is None:
            raise GradtightError(f"The loss of phase {phase.name!r} returned None in the middle of a step.")
        return tally

    def _over_parts(self, run: Callable[[int], None], loss: Callable[..., Any] | None) -> None:
        """Run each part as if it were the batch: on the buffers before it, and on what earlier phases left for it."""
        if len(self._parts.batches) == 1:
            run(0)
            return
        self._buffers = buffers = PartBuffers(self._setup, self._parts.sizes)
        for index in range(len(self._parts.batches)):
            self._stashes.put_back(index)
            with buffers.part(index):
                run(index)
            if self._position + 1 < len(self._phases):
                self._stashes.note(index, (loss, self._setup.forward), buffers.networks)
        buffers.finish()

    @thawing_on_error
    def _add_part(
        self, tally: Tally | Lone, index: int, phase: Phase, forward: SharedForward | None, later: Sequence[Core]
    ) -> bool:
        """A function of its own, so that a part's activations are gone before the next part's are made."""
        setup, core, part_began = self._setup, phase.updater._core, now()
        precision = phase.precision or setup.precision
        arguments, others, retain = [self._parts.batches[index]], setup.others[core], False
        if forward is not None:
            outputs, in_graph, retain = forward.outputs_for(index, core, later, self._buffers)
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
            if forward is not None:
                self._kept.check_outputs(loss, core, (phase.name, index), forward.trains(index, core))
                if not forward.trains(index, core):
                    self._kept.note_cut(outputs, (phase.name, index))
            for each in self._to_come:
                if not others <= setup.others[each]:
                    self._kept.note_frozen(each, phase.name, loss_began)
            tally.add(loss, self._parts.fractions[index], retain_graph=retain)
        if forward is not None and not retain:
            forward.spend(index, core)
        return True

    def _forward_for(self, users: Sequence[Core], precision: Precision) -> SharedForward | None:
        setup, batches = self._setup, self._parts.batches
        if (function := setup.forward) is None:
            return None

        as_given: dict[int, Any] = {}  # a forward may replace entries of its batch, and a replay must not see that

        def forward(index: int) -> Any:
            batch = batches[index]
            if index in as_given:
                batch = copy_containers(as_given[index])
            elif len(batches) > 1:
                as_given[index] = copy_containers(batch)
            with autocast(precision, setup.device):
                return function(batch)

        return SharedForward(forward, len(batches), users, setup)
