"""A run's folder: saving into it, and choosing the checkpoint to go on from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gradtight.errors import GradtightError
from gradtight.training.distributed.world import on_rank_zero
from gradtight.training.fit.checkpoints import files
from gradtight.training.fit.checkpoints.folder import Folder
from gradtight.training.fit.log import MetricsLog, Row
from gradtight.training.fit.options import Options
from gradtight.training.fit.snapshots import Snapshots


class Storage:
    def __init__(self, out: Path, snapshots: Snapshots, options: Options) -> None:
        self._out, self._snapshots, self._options = out, snapshots, options
        self._folder = Folder(out, options.keep)
        self.log = MetricsLog(out)
        self._saved_step: int | None = None
        # The `path` and `digest` of each checkpoint that `resume=PATH` has started this history from.
        self._sources: list[dict[str, str]] = []

    @property
    def saved_step(self) -> int | None:
        """The step whose checkpoint needs no writing."""
        return None if self._snapshots.is_outdated else self._saved_step

    @contextmanager
    def opened(self) -> Iterator[Row | None]:
        """Lock the folder and resume. Gives the last row, or None if the run starts afresh."""
        resume = self._options.resume
        self._snapshots.check()
        with self._folder.locked():
            if not resume and (self._folder.checkpoints() or on_rank_zero(self.log.has_rows)):
                raise GradtightError(f"{self._out} already holds a run. Resume it, or choose another folder.")
            newest = self._folder.newest_whole()
            if isinstance(resume, Path) and not (newest and self._came_from(newest, resume)):
                yield self._start_from(resume)
            elif newest:
                yield self._go_on_from(newest)
            else:
                on_rank_zero(self.log.start_afresh)
                yield None

    def save(self, owed: str | None) -> Path:
        """Raises OSError on all ranks if the disk fails on any."""
        manifest, tree, tensors = self._snapshots.take(owed)
        on_rank_zero(self.log.flush)
        with self._folder.adding(manifest["step"]) as path:
            files.write(path, manifest | {"keep": self._options.keep, "sources": self._sources}, tree, tensors)
        path = self._folder.at(manifest["step"])
        self._snapshots.saved_as(path)
        self._saved_step = None if owed else manifest["step"]
        return path

    def _came_from(self, newest: Path, source: Path) -> bool:
        if source in (self._out.resolve(), self._folder.path.resolve()):
            return True
        last = files.read_manifest(newest).get("sources", [])[-1:]
        if on_rank_zero((source / files.SUMS).exists):
            return any(each["digest"] == files.digest(source) for each in last)
        # It is a run's folder, which may have moved on since, or a checkpoint that has been deleted.
        return any(each["path"] == str(source) for each in last)

    def _go_on_from(self, path: Path) -> Row:
        self._set_sources(files.read_manifest(path).get("sources", []))
        self._saved_step = self._snapshots.resume(path)
        self._folder.tidy()
        return self._rewind_log(self._saved_step)

    def _start_from(self, source: Path) -> Row:
        path = checkpoint_at(source)
        earlier = files.read_manifest(path).get("sources", [])
        self._set_sources([*earlier, {"path": str(source), "digest": files.digest(path)}])
        step = self._snapshots.resume(path, by_name=True)
        if path.resolve() == self._folder.at(step).resolve():
            self._folder.set_aside(after=step)
            self._saved_step = step
            on_rank_zero(self.log.keep_a_copy)
            return self._rewind_log(step)
        self._folder.set_aside(after=-1)
        on_rank_zero(self.log.start_afresh)
        return {"step": step}

    def _set_sources(self, sources: list[dict[str, str]]) -> None:
        self._sources, self._folder.protected = sources, {Path(each["path"]) for each in sources}

    def _rewind_log(self, step: int) -> Row:
        last = step - 1 if self._snapshots.owed == "report" else step
        return on_rank_zero(lambda: self.log.go_back_to(last))


def checkpoint_at(path: Path) -> Path:
    """The checkpoint that `resume=PATH` names: that one, or the newest of a run's folder."""
    if on_rank_zero((path / files.MANIFEST).exists):
        if damage := files.damage(path):
            raise GradtightError(f"Checkpoint {path} is damaged: {damage}. Restore it, or name another.")
        return path
    folder = Folder(path.parent if path.name == "checkpoints" else path, None)
    if on_rank_zero(folder.path.is_dir) and (newest := folder.newest_whole()):
        return newest
    raise GradtightError(f"resume={str(path)!r} is neither a checkpoint, such as RUN/checkpoints/step-N, nor a run.")
