"""A run's folder: saving the loop into it, and resuming from it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.checkpoints import contents, files
from gradtight.training.checkpoints.decoding import Decoder
from gradtight.training.checkpoints.encoding import Encoder
from gradtight.training.checkpoints.folder import Folder
from gradtight.training.checkpoints.identity import add_missing_groups, check_identity, identity
from gradtight.training.data.batches import Batches
from gradtight.training.generators import branch, get_states, preserved, set_states
from gradtight.training.inventory import Inventory
from gradtight.training.loop.averages import Averages
from gradtight.training.loop.log import MetricsLog, Row
from gradtight.training.replicas.world import on_first, rank, together, world_size
from gradtight.training.unwrapping import buffer_broadcasts, set_buffer_broadcasts


class Storage:
    def __init__(
        self,
        held: Inventory,
        batches: Batches,
        averages: Averages,
        out: Path,
        keep: int | None,
        config: Mapping[str, Any] | None,
    ) -> None:
        self._held, self._batches, self._averages, self._config = held, batches, averages, config
        self._folder = Folder(out, keep)
        self.log = MetricsLog(out)
        self.saved_step: int | None = None

    @contextmanager
    def opened(self, steps: int, *, resume: bool) -> Iterator[Row | None]:
        """Lock the folder and resume from it. Gives the last row, or None if the run starts afresh."""
        # What cannot be saved is refused now, not after hours.
        identity(self._held, self._config)
        together(lambda: Encoder().encode(contents.contents(self._held), ""))
        with self._folder.locked():
            if not resume and (self._folder.checkpoints() or on_first(self.log.has_rows)):
                raise GradtightError(
                    f"{self.log.path.parent} already holds a run. Resume it, or choose another folder."
                )
            if (path := self._folder.newest_whole()) is None:
                on_first(self.log.start_afresh)
                yield None
            else:
                yield self._resume(path, steps)

    def save(self) -> Path:
        """Raises OSError on all ranks if the disk fails on any."""
        step = self._held.engine.step_count
        encoder, encoded = Encoder(), {}
        together(lambda: encoded.update(encoder.encode(self._tree(), "")))
        on_first(self.log.flush)
        manifest = {"step": step, **identity(self._held, self._config)}
        with self._folder.adding(step) as path:
            files.write(path, manifest, encoded, encoder.tensors)
        self.saved_step = step
        return self._folder.at(step)

    def _tree(self) -> dict[str, Any]:
        return contents.contents(self._held) | {
            "data": self._batches.state_dict(),
            "random": get_states(self._batches.generators),
            "averages": self._averages.state_dict(),
            "buffer_broadcasts": buffer_broadcasts(self._held.modules.values()),
        }

    def _resume(self, path: Path, steps: int) -> Row:
        manifest = files.read_manifest(path)
        step, ranks = manifest["step"], manifest["ranks"]
        add_missing_groups(self._held, manifest)
        together(lambda: check_identity(path, manifest, identity(self._held, self._config)))
        if step > steps:
            raise GradtightError(f"{path} is already past steps={steps}, which is the total of the whole run.")
        if step < (reached := self._held.engine.step_count) and rank() == 0:
            warnings.warn(f"The Engine was at step {reached}, and goes back to {path}.", GradtightWarning, stacklevel=2)
        if ranks == world_size():
            together(lambda: self._load(path))
        else:
            together(lambda: self._load_from_other_ranks(path, ranks, step))
        self._held.engine.step_count = self.saved_step = step
        self._folder.tidy()
        return on_first(lambda: self.log.go_back_to(step))

    def _load(self, path: Path) -> None:
        saved = tree, tensors = files.read_rank(path, rank())
        contents.load_extras(self._held, saved)
        contents.load_networks(self._held, saved)
        decode = Decoder(tensors, self._held.device).decode
        self._batches.load_state_dict(decode(tree["data"], self._batches.state_dict(), "data"))
        self._averages.load_state_dict(decode(tree["averages"]))
        set_buffer_broadcasts(self._held.modules.values(), tree["buffer_broadcasts"])
        set_states(self._batches.generators, decode(tree["random"]))

    def _load_from_other_ranks(self, path: Path, ranks: int, step: int) -> None:
        saved = [files.read_rank(path, index) for index in range(ranks)]
        # Saved generators would give new ranks an old rank's numbers, so all go by the program's own seeds.
        with preserved(self._batches.generators):
            contents.load_extras(self._held, saved[rank() % ranks])
            contents.load_networks(self._held, saved[0], windows=saved)
        branch(self._batches.generators, step)
        tree, tensors = saved[0]
        self._batches.load_state_dict({key: tree["data"][key] for key in ("epoch", "taken")})
        if rank() == 0:
            decoder = Decoder(tensors, self._held.device)
            self._averages.load_state_dict(decoder.decode(tree["averages"]))
            warnings.warn(
                f"{path} was written by {ranks} rank(s) and resumes on {world_size()}. Weights, "
                "optimizers, schedulers and the number of batches taken carry over, but the run is no longer "
                "exact: random numbers and the split of the data differ, all ranks get rank 0's buffers, and "
                "each takes Engine(state=...) from one old rank.",
                GradtightWarning,
                stacklevel=2,
            )
