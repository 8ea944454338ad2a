"""One call of fit."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from gradtight._torch.pytree import map_tensors
from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.distributed.world import on_rank_zero, rank, world_size
from gradtight.training.fit.alarms import Alarms
from gradtight.training.fit.averages import Averages, mean_over_ranks
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.bookmarks import END
from gradtight.training.fit.data.shield import shielded_workers
from gradtight.training.fit.displays import Progress, tensorboard_writer
from gradtight.training.fit.interludes import evaluating, share_buffers, shared_buffers
from gradtight.training.fit.log import Row
from gradtight.training.fit.memory import Memory
from gradtight.training.fit.options import Options
from gradtight.training.fit.registry import Inventory
from gradtight.training.fit.schedulers import Schedulers
from gradtight.training.fit.snapshots import Snapshots
from gradtight.training.fit.storage import Storage, checkpoint_at
from gradtight.training.rng import preserved

# A disk may be full for a while. After so many failed saves in a row, going on would only add to what is lost.
_FAILED_SAVES = 3


class Run:
    """Whatever happens only at the end, or at a time that the clock chooses, leaves training untouched."""

    def __init__(self, held: Inventory, batches: Batches, options: Options, memory: Memory) -> None:
        engine, self._device = held.engine, held.device
        self._engine, self._batches, self._options = engine, batches, options
        self._modules = list(held.modules.values())
        self._averages = Averages()
        self._schedulers = Schedulers(engine, options.monitor)
        self._alarms = Alarms(options.checkpoint_minutes)
        self._memory = memory
        self._snapshots = self._storage = None
        if options.out or not isinstance(options.resume, bool):
            self._snapshots = Snapshots(held, batches, self._averages, self._schedulers, options, memory)
            self._storage = options.out and Storage(options.out, self._snapshots, options)
        self._failed_saves = 0
        self._board: Any = None
        self._row: Row = {"step": engine.step_count}

    def complete(self) -> Row:
        with ExitStack() as stack:
            self._start(stack)
            self._train()
            self._memory.rest(self._engine, self._batches)
            if self._storage:
                self._save(must=True)
                self._alarms.settle()
            if self._alarms.signal and not self._alarms.is_only_a_notice(self._alarms.signal):
                self._progress.say(f"Stopped by a signal. Step {self._engine.step_count} is saved.")
            else:
                self._engine.refuse_if_untrained()
                share_buffers(self._modules)
                with preserved(self._batches.generators):
                    self._fire("fit_end")
        return self._row

    def _start(self, stack: ExitStack) -> None:
        engine, options = self._engine, self._options
        self._schedulers.check(self._batches.loader, validates=options.validate_every is not None)
        last_row = None
        if self._storage:
            stack.enter_context(shielded_workers(self._batches.loader))
            last_row = stack.enter_context(self._storage.opened())
            stack.enter_context(self._alarms)
        elif self._snapshots and isinstance(options.resume, Path):
            self._snapshots.resume(checkpoint_at(options.resume))
            last_row = {"step": engine.step_count}
        if engine.step_count > options.steps:
            raise GradtightError(f"The Engine is already past steps={options.steps}, the whole run's total.")
        fresh = last_row is None and engine.step_count == 0
        if options.tensorboard:
            on_rank_zero(lambda: self._open_board(stack, 0 if fresh else engine.step_count + 1))
        stack.enter_context(self._memory.running(engine))
        with nullcontext() if fresh else preserved(self._batches.generators):
            self._fire("fit_start")
        if self._snapshots:
            self._snapshots.after_fit_start()
        progress = Progress(engine.step_count, options.steps, shown=options.progress and rank() == 0)
        self._progress = stack.enter_context(closing(progress))
        if fresh and options.validate:
            values = self._validate()
            self._schedulers.check_names(values)
            self._write(values)
        if last_row is not None:
            self._row = last_row
            self._progress.say(f"Resumed {options.out or options.resume} at step {engine.step_count}.")
        if self._snapshots and self._snapshots.owed:
            self._finish_step(self._snapshots.owed)

    def _train(self) -> None:
        engine, device = self._engine, self._device
        while engine.step_count < self._options.steps and not self._alarms.signal:
            batch = self._batches.take()
            if batch is END:
                self._end_epoch()
                continue
            if device.type != "cpu":
                batch = map_tensors(lambda tensor: tensor.to(device, non_blocking=True), batch)
            self._averages.add(engine.step(batch))
            self._progress.advance()
            self._finish_step("report")
            if self._storage and (self._alarms.ring() or self._is_due(self._options.checkpoint_every)):
                is_stopped = self._alarms.signal and not self._alarms.is_only_a_notice(self._alarms.signal)
                self._save(must=bool(is_stopped) or engine.step_count == self._options.steps)
                self._alarms.pass_on_notice()

    def _finish_step(self, owed: str) -> None:
        """What follows a step, from "report" or from "epoch_end" on."""
        if owed == "epoch_end":
            self._fire("epoch_end", self._batches.epoch - 1)
            return
        self._report()
        if self._batches.ended():
            self._end_epoch()

    @contextmanager
    def _saved_if_it_fails(self, owed: str) -> Iterator[None]:
        """Round the user's code between steps. A resume does again what was `owed`."""
        if not self._storage:
            yield
        elif world_size() > 1:
            # The other ranks may be waiting for this one when it fails, so there is no saving afterwards.
            if owed == "report" and self._engine.step_count == self._options.steps:
                self._save(must=False, owed=owed)
            yield
        else:
            try:
                yield
            except Exception:
                self._save(must=False, owed=owed)
                raise

    def _report(self) -> None:
        options = self._options
        last = self._engine.step_count == options.steps
        logs, validates = self._is_due(options.log_every), self._is_due(options.validate_every)
        if not (logs or validates or last):
            return
        training = self._averages.means()
        validation = {}
        if options.validate and (validates or last):
            with self._saved_if_it_fails("report"):
                validation = self._validate()
        self._write(training | self._schedulers.learning_rates() | validation)
        if logs or validates:
            self._averages.clear()
            self._schedulers.observe(training | (validation if validates else {}))

    def _validate(self) -> Row:
        assert self._options.validate is not None
        with preserved(self._batches.generators), shared_buffers(self._modules), evaluating(self._modules):
            metrics = mean_over_ranks(_as_totals(self._options.validate()))
            self._fire("after_validation", dict(metrics))
        return {f"val/{name}": value for name, value in metrics.items()}

    def _write(self, values: Row) -> None:
        step = self._engine.step_count
        self._row = {"step": step, **values}
        self._progress.show(values)
        if self._storage and rank() == 0:
            self._storage.log.append(self._row)
        if self._board is not None:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)

    def _end_epoch(self) -> None:
        self._schedulers.end_epoch()
        with self._saved_if_it_fails("epoch_end"):
            self._fire("epoch_end", self._batches.epoch - 1)

    def _save(self, *, must: bool, owed: str | None = None) -> None:
        step = self._engine.step_count
        if not self._storage or self._storage.saved_step == step:
            return
        with preserved(self._batches.generators):
            try:
                path = self._storage.save(owed)
            except OSError as error:
                self._failed_saves += 1
                message = f"Cannot save step {step} in {self._options.out}: {error}. Older checkpoints are intact."
                if not owed and (must or self._failed_saves >= _FAILED_SAVES):
                    self._memory.rest(self._engine, self._batches)
                    raise GradtightError(f"{message} Make room, or choose another folder.") from error
                warnings.warn(f"{message} Training goes on.", GradtightWarning, stacklevel=2)
            else:
                self._failed_saves = 0
                if not owed:
                    with shared_buffers(self._modules):
                        self._fire("after_checkpoint", path)
        self._alarms.restart_timer()

    def _open_board(self, stack: ExitStack, first_step: int) -> None:
        assert self._options.out is not None
        self._board = stack.enter_context(tensorboard_writer(self._options.out, first_step))

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self._engine.step_count % every == 0

    def _fire(self, hook: str, *arguments: Any) -> None:
        self._engine.notify(hook, *arguments)


def _as_totals(result: Any) -> dict[str, list[float]]:
    try:
        values: Mapping[str, Any] = {} if result is None else result
        return {str(name).removeprefix("val/"): [float(value), 1] for name, value in values.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise GradtightError(f"validate must return a dict of single numbers, not {result!r:.200}.") from error
