"""One call of fit."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.devices import device_for_batches, moved
from gradtight.training.distributed.world import on_rank_zero, world_size
from gradtight.training.engine.engine import BaseEngine
from gradtight.training.fit.checkpoints.folder import checkpoint_at
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.loader_state import END
from gradtight.training.fit.data.sources import has_state
from gradtight.training.fit.data.worker_signals import masked_worker_signals
from gradtight.training.fit.displays import Display, ProgressBar, TensorBoard
from gradtight.training.fit.eval_context import evaluating, share_buffers, shared_buffers
from gradtight.training.fit.metrics import Averages, Row, validation_means
from gradtight.training.fit.options import Options
from gradtight.training.fit.run_folder import RunFolder
from gradtight.training.fit.schedulers import Schedulers
from gradtight.training.fit.signals import Signals
from gradtight.training.fit.state.checkpointer import Checkpointer, Owed
from gradtight.training.fit.state.engine_state import EngineState
from gradtight.training.fit.state.history import history_of
from gradtight.training.rng import generators_of, get_states, preserved, set_states

# A disk may be full for a while. After so many failed saves in a row, going on would only add to what is lost.
_MOST_FAILED_SAVES = 3


class Loop:
    """Whatever happens only at the end, or at a time that the clock chooses, leaves training untouched."""

    def __init__(self, engine: BaseEngine, loader: Iterable[Any], options: Options) -> None:
        live = EngineState(engine)
        self._engine, self._options, self._device = engine, options, device_for_batches(live.parameters)
        self._modules = list(live.modules.values())
        self._history = history = history_of(engine)
        continued = history.batches_to_continue(loader, engine.step_count)
        self._batches = continued or Batches(loader, generators_of(engine.state, live.devices))
        self._averages = Averages()
        self._schedulers = Schedulers(engine, options.monitor)
        self._signals = Signals(options.checkpoint_minutes)
        self._checkpointer = self._folder = None
        if options.out or isinstance(options.resume, Path):
            self._checkpointer = Checkpointer(live, self._batches, self._averages, self._schedulers, options, history)
            self._folder = options.out and RunFolder(options.out, self._checkpointer, options)
        self._saves_failed_fetch = bool(self._folder) and world_size() == 1 and not has_state(loader)
        self._failed_saves = 0
        self._displays: list[Display] = []
        self._row: Row = {"step": engine.step_count}

    def run(self) -> Row:
        with ExitStack() as stack:
            stack.callback(self._batches.pause)
            self._schedulers.check(self._batches.loader, validates=self._options.validate_every is not None)
            self._start(self._resume(stack), stack)
            self._train()
            self._finish()
        return self._row

    def _resume(self, stack: ExitStack) -> Row | None:
        """The last row of the run that goes on, or None if there is none."""
        if self._folder:
            stack.enter_context(masked_worker_signals(self._batches.loader))
            last_row = stack.enter_context(self._folder.opened())
            stack.enter_context(self._signals)
            return last_row
        if self._checkpointer and isinstance(self._options.resume, Path):
            self._checkpointer.resume(checkpoint_at(self._options.resume))
            return {"step": self._engine.step_count}
        return None

    def _start(self, last_row: Row | None, stack: ExitStack) -> None:
        engine, options, history = self._engine, self._options, self._history
        if engine.step_count > options.steps:
            raise GradtightError(f"The Engine is already past steps={options.steps}, the whole run's total.")
        fresh = last_row is None and engine.step_count == 0
        on_rank_zero(lambda: self._open_displays(0 if fresh else engine.step_count + 1, stack))
        history.has_run, history.batches = True, None
        stack.callback(lambda: setattr(history, "step", engine.step_count))
        with nullcontext() if fresh else preserved(self._batches.generators):
            engine.notify("fit_start")
        owed = self._checkpointer and self._checkpointer.finish_resuming()
        self._show("fit_start")
        if fresh and options.validate:
            values = self._validate()
            self._schedulers.watching(values)  # A misspelt `monitor` is refused now.
            self._write(values)
        if last_row is not None:
            self._row = last_row
            self._show("say", f"Resumed {options.out or options.resume} at step {engine.step_count}.")
        if owed == "report":
            self._finish_step()
        elif owed == "epoch_end":
            engine.notify("epoch_end", self._batches.epoch - 1)

    def _train(self) -> None:
        engine, device, options = self._engine, self._device, self._options
        while engine.step_count < options.steps and not self._signals.signal:
            batch = self._fetch(self._batches.take)
            if batch is END:
                self._end_epoch()
                continue
            if device.type != "cpu":
                batch = moved(batch, device)
            updates = engine.step(batch)
            self._averages.add(updates)
            self._show("batch_end", batch, updates)
            self._finish_step()
            if self._folder and (self._signals.ask_to_save() or self._is_due(options.checkpoint_every)):
                self._save(must=self._signals.ends_run or engine.step_count == options.steps)
                self._signals.pass_on_notice()

    def _finish(self) -> None:
        self._history.batches = self._batches
        if self._folder:
            self._save(must=True)
            self._signals.settle()
        if self._signals.ends_run:
            self._show("say", f"Stopped by a signal. Step {self._engine.step_count} is saved.")
            return
        self._engine.refuse_if_untrained()
        share_buffers(self._modules)
        with preserved(self._batches.generators):
            self._engine.notify("fit_end")

    def _finish_step(self) -> None:
        self._report()
        if self._batches.has_taken_all() and self._fetch(self._batches.ended):
            self._end_epoch()

    def _report(self) -> None:
        options = self._options
        last = self._engine.step_count == options.steps
        logs, validates = self._is_due(options.log_every), self._is_due(options.validate_every)
        if not (logs or validates or last):
            return
        training = self._averages.means()
        validation = {}
        if options.validate and (validates or last):
            if last and world_size() > 1:
                self._save(must=False, owed="report")  # Ahead of time, as replicas cannot save after a failure.
            with self._saved_if_it_fails("report"):
                validation = self._validate()
        self._write(training | self._schedulers.learning_rates() | validation)
        if logs or validates:
            self._averages.clear()
            self._schedulers.observe(training | (validation if validates else {}))

    def _validate(self) -> Row:
        assert self._options.validate is not None
        with preserved(self._batches.generators), shared_buffers(self._modules), evaluating(self._modules):
            metrics = validation_means(self._options.validate())
            self._engine.notify("after_validation", dict(metrics))
        return {f"val/{name}": value for name, value in metrics.items()}

    def _write(self, values: Row) -> None:
        self._row = {"step": self._engine.step_count, **values}
        if self._folder:
            self._folder.log(self._row)
        self._show("after_log", self._row)

    def _end_epoch(self) -> None:
        self._schedulers.end_epoch()
        with self._saved_if_it_fails("epoch_end"):
            self._engine.notify("epoch_end", self._batches.epoch - 1)

    def _fetch(self, call: Callable[[], Any]) -> Any:
        """If the loader raises, save as things stood before. One with a `state_dict` may have moved past its batch."""
        if not (self._saves_failed_fetch and self._engine.step_count):
            return call()
        states = get_states(self._batches.generators)
        with self._saved_if_it_fails(None):
            try:
                return call()
            except Exception:
                set_states(self._batches.generators, states)
                raise

    @contextmanager
    def _saved_if_it_fails(self, owed: Owed) -> Iterator[None]:
        """Round the user's code between steps. A resume does again what was `owed`."""
        try:
            yield
        except Exception:
            if world_size() == 1:  # Other ranks would be waiting somewhere else.
                self._save(must=False, owed=owed)
            raise

    def _save(self, *, must: bool, owed: Owed = None) -> None:
        step = self._engine.step_count
        if not self._folder or self._folder.has_saved(step):
            return
        with preserved(self._batches.generators):
            try:
                path = self._folder.save(owed)
            except OSError as error:
                self._failed_saves += 1
                message = f"Cannot save step {step} in {self._options.out}: {error}. Older checkpoints are intact."
                if not owed and (must or self._failed_saves >= _MOST_FAILED_SAVES):
                    self._history.batches = self._batches  # The Engine is whole, and another fit can go on from it.
                    raise GradtightError(f"{message} Make room, or choose another folder.") from error
                warnings.warn(f"{message} Training goes on.", GradtightWarning, stacklevel=2)
            else:
                self._failed_saves = 0
                if not owed:
                    with shared_buffers(self._modules):
                        self._engine.notify("after_checkpoint", path)
        self._signals.restart_timer()

    def _open_displays(self, first_step: int, stack: ExitStack) -> None:
        options = self._options
        if options.out and options.tensorboard and not (self._folder and self._folder.is_read_only):
            self._displays.append(TensorBoard(options.out, first_step))
        if options.progress:
            self._displays.append(ProgressBar(options.steps))
        for display in self._displays:
            stack.callback(display.close)

    def _show(self, event: str, *arguments: Any) -> None:
        for display in self._displays:
            getattr(display, event)(self._engine, *arguments)

    def _is_due(self, every: int | None) -> bool:
        return every is not None and self._engine.step_count % every == 0
