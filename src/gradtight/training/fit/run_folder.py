"""A run's folder: saving into it, and choosing the checkpoint to go on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError
from gradtight.training.distributed.world import on_rank_zero, rank
from gradtight.training.fit.best import KeepBest
from gradtight.training.fit.checkpoints import files
from gradtight.training.fit.checkpoints.files import Checkpoint
from gradtight.training.fit.checkpoints.folder import Folder, checkpoint_at
from gradtight.training.fit.metrics import Row
from gradtight.training.fit.metrics_file import MetricsFile
from gradtight.training.fit.options import Options
from gradtight.training.fit.state.checkpointer import Checkpointer, Owed


class RunFolder:
    def __init__(self, out: Path, checkpointer: Checkpointer, options: Options, keepers: list[KeepBest]) -> None:
        self._keepers = keepers
        self._out, self._checkpointer, self._options = out, checkpointer, options
        self._folder = Folder(out, options.keep)
        self._metrics = MetricsFile(out)
        self._saved_step: int | None = None
        # Whether a later `fit` of the program has gone further, so that this one must write nothing.
        self.is_read_only = False

    @contextmanager
    def opened(self) -> Iterator[Row | None]:
        """Lock the folder and resume. Gives the last row, or None if the run starts afresh."""
        resume = self._options.resume
        self._checkpointer.check()
        with self._folder.locked():
            if not resume and (self._folder.checkpoints() or on_rank_zero(self._metrics.has_rows)):
                raise GradtightError(f"{self._out} already holds a run. Resume it, or choose another folder.")
            newest = self._folder.newest_whole()
            if isinstance(resume, Path) and not (newest and self._came_from(newest, resume)):
                yield self._start_from(resume)
            elif newest and newest.step > self._options.last_step and (ended := self._end_of_stage()):
                yield self._revisit(ended)
            elif newest:
                yield self._go_on_from(newest)
            else:
                on_rank_zero(self._metrics.start_afresh)
                self._keep_only_own_best({})
                yield None

    def log(self, row: Row) -> None:
        if rank() == 0:
            self._metrics.append(row)

    def has_saved(self, step: int) -> bool:
        return self.is_read_only or (step == self._saved_step and not self._checkpointer.is_outdated)

    def save(self, owed: Owed) -> Path:
        """Raises OSError on all ranks if the disk fails on any."""
        manifest, tree, tensors = self._checkpointer.encode(owed)
        step = manifest["step"]
        on_rank_zero(self._metrics.flush)
        best = self._best_with(step)
        manifest |= {"keep": self._options.keep, "sources": self._folder.sources, "best": best}
        with self._folder.adding(step, best) as path:
            files.write(path, manifest, tree, tensors)
        self._checkpointer.saved_as(Checkpoint(self._folder.at(step)))
        self._saved_step = step
        return self._folder.at(step)

    def _best_with(self, step: int) -> dict[str, Any]:
        """Once this step is saved. The first KeepBest's comes first, and that of one that has been removed stays."""
        new = {each.monitor: {"step": step, "value": each.value} for each in self._keepers if each.step == step}
        best = self._folder.best | new
        return {each.monitor: best[each.monitor] for each in self._keepers if each.monitor in best} | best

    def _keep_only_own_best(self, best: dict[str, Any]) -> None:
        """At the start of a history. A best checkpoint that is in another folder, or gone, is none to beat."""
        present = self._folder.checkpoints()
        self._folder.best = {name: each for name, each in best.items() if self._folder.at(each["step"]) in present}
        for keeper in self._keepers:
            if keeper.monitor not in self._folder.best:
                keeper.start_over()

    def _came_from(self, newest: Checkpoint, source: Path) -> bool:
        if source in (self._out.resolve(), self._folder.path.resolve()):
            return True
        last = newest.sources[-1:]
        if on_rank_zero((source / files.SUMS).exists):
            return any(each["digest"] == files.digest(source) for each in last)
        # It is a run's folder, which may have moved on since, or a checkpoint that has been deleted.
        return any(each["path"] == str(source) for each in last)

    def _go_on_from(self, checkpoint: Checkpoint) -> Row:
        self._folder.sources, self._folder.best = checkpoint.sources, checkpoint.best
        self._checkpointer.resume(checkpoint)
        self._folder.tidy()
        return self._rewind_to(checkpoint.step)

    def _end_of_stage(self) -> Checkpoint | None:
        path = self._folder.at(int(self._options.last_step))
        if path not in self._folder.checkpoints() or files.damage(path):
            return None
        checkpoint = Checkpoint(path)
        return None if checkpoint.manifest.get("owed") else checkpoint

    def _revisit(self, checkpoint: Checkpoint) -> Row:
        """The code between two stages then sees the weights that it saw the first time."""
        self.is_read_only = True
        self._checkpointer.resume(checkpoint)
        return on_rank_zero(lambda: self._metrics.last_row_until(checkpoint.step))

    def _start_from(self, source: Path) -> Row:
        checkpoint = checkpoint_at(source)
        self._folder.sources = [*checkpoint.sources, {"path": str(source), "digest": files.digest(checkpoint.path)}]
        self._checkpointer.resume(checkpoint, by_name=True)
        if checkpoint.path.resolve() == self._folder.at(checkpoint.step).resolve():
            self._folder.set_aside(after=checkpoint.step)
            self._keep_only_own_best(checkpoint.best)
            on_rank_zero(self._metrics.keep_a_copy)
            return self._rewind_to(checkpoint.step)
        self._folder.set_aside(after=-1)
        self._keep_only_own_best({})
        on_rank_zero(self._metrics.start_afresh)
        return {"step": checkpoint.step}

    def _rewind_to(self, step: int) -> Row:
        self._saved_step = step
        last = step - 1 if self._checkpointer.owed == "report" else step
        return on_rank_zero(lambda: self._metrics.go_back_to(last))
