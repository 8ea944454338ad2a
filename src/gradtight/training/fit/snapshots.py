"""The whole loop as a checkpoint holds it, and going on from one."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from gradtight._torch.unwrapping import buffer_broadcasts, set_buffer_broadcasts
from gradtight.errors import GradtightError, GradtightWarning
from gradtight.training.distributed.world import on_all_ranks, rank, world, world_size
from gradtight.training.fit.averages import Averages
from gradtight.training.fit.checkpoints import contents, files
from gradtight.training.fit.checkpoints.changes import Changes
from gradtight.training.fit.checkpoints.decoding import Decoder
from gradtight.training.fit.checkpoints.encoding import Encoder
from gradtight.training.fit.checkpoints.identity import (
    add_missing_groups,
    changed_identity,
    check_identity,
    differences,
    identity,
    listed,
)
from gradtight.training.fit.checkpoints.unnamed import Unnamed
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.bookmarks import NotRepeatedError
from gradtight.training.fit.data.resplitting import place_on_other_ranks
from gradtight.training.fit.memory import Memory
from gradtight.training.fit.options import Options
from gradtight.training.fit.registry import Inventory
from gradtight.training.fit.schedulers import Schedulers
from gradtight.training.rng import branch, get_states, preserved, set_states


class Snapshots:
    def __init__(
        self,
        held: Inventory,
        batches: Batches,
        averages: Averages,
        schedulers: Schedulers,
        options: Options,
        memory: Memory,
    ) -> None:
        self._held, self._batches, self._averages, self._schedulers = held, batches, averages, schedulers
        self._options, self._memory = options, memory
        self._unnamed = Unnamed(held, batches, memory.moved, memory.schedules)
        batches.appearance.describe()  # It is of the data as the program made it, before any step.
        self._loaded: tuple[Path, contents.Saved] | None = None
        self._place = (0, 0)
        # What was still to do after the resumed step: "report" or "epoch_end".
        self.owed: str | None = None
        # Whether the loop differs from the checkpoint that it was resumed from.
        self.is_outdated = False

    def check(self) -> None:
        """What cannot be saved is refused now, not after hours."""
        self._identity()
        self._program = self._memory.settings.described  # Now, for a schedule's function may read what the run changes.
        on_all_ranks(lambda: Encoder().encode(contents.contents(self._held), ""))

    def take(self, owed: str | None) -> tuple[dict[str, Any], dict[str, Any], Mapping[str, Tensor]]:
        """The manifest, this rank's encoded state, and its tensors."""
        encoder, encoded, unnamed = Encoder(), {}, self._unnamed.state_dict()
        on_all_ranks(lambda: encoded.update(encoder.encode(self._tree() | unnamed, "")))
        manifest = {"step": self._held.engine.step_count, "owed": owed, "monitor": self._schedulers.monitors}
        return manifest | self._identity() | {"program": self._program}, encoded, encoder.tensors

    def saved_as(self, path: Path) -> None:
        self._memory.checkpoint, self.is_outdated = files.digest(path), False

    def resume(self, path: Path, *, by_name: bool = False) -> int:
        """Returns the checkpoint's step. Nothing is loaded unless it is this run's."""
        engine, memory, manifest = self._held.engine, self._memory, files.read_manifest(path)
        step, ranks = int(manifest["step"]), manifest["ranks"]
        add_missing_groups(self._held, manifest)
        on_all_ranks(lambda: check_identity(path, manifest, self._identity()))
        if step > self._options.steps:
            raise GradtightError(
                f"{path} is already past steps={self._options.steps}, which is the total of the whole run."
            )
        is_own = memory.checkpoint == files.digest(path)
        if engine.step_count > step and not (is_own or by_name):
            raise GradtightError(
                f"The Engine is at step {engine.step_count}, and {path} would take it back to another run's step "
                f"{step}. Choose another folder to keep it, or resume with a new Engine."
            )
        indices = [rank()] if ranks == world_size() else range(ranks)
        saved: list[contents.Saved] = []
        on_all_ranks(lambda: saved.extend(files.read_rank(path, index) for index in indices))
        # An Engine that went on from its own checkpoint is the newer of the two, unless it broke off within a step.
        is_live = is_own and not by_name and memory.broken_at != engine.step_count
        changes = Changes(self._held, memory.settings, manifest, saved[0])
        if not is_live:
            changes.find(are_expected=self._options.new_settings)
        self._allow(path, self._changed_settings(manifest, saved[rank() % len(saved)]) + changes.found)
        if not (is_live and memory.kept_its_place):
            self._find_place(path, saved[0], ranks)
        if is_live:
            self._go_on_live(saved[0], step)
        else:
            on_all_ranks(lambda: self._load(path, saved, manifest, changes))
        memory.checkpoint = files.digest(path)
        return step

    def after_fit_start(self) -> None:
        """That callback may create a target network, or tell the dataset how far the run has come."""
        self._unnamed.note_start()
        if self._loaded:
            (path, saved), self._loaded = self._loaded, None
            found = on_all_ranks(lambda: self._unnamed.load(saved))
            self._allow(path, max(found))
        if any(on_all_ranks(self._fails_to_seek)):
            self._batches.start_anew(*self._place)
            self.is_outdated = True

    def _fails_to_seek(self) -> bool:
        try:
            self._batches.seek()
        except NotRepeatedError:
            if not self._options.new_settings:
                raise
            return True
        return False

    def _identity(self) -> dict[str, Any]:
        return identity(self._held, self._options.config)

    def _tree(self) -> dict[str, Any]:
        return contents.contents(self._held) | {
            "data": self._batches.state_dict(),
            "random": get_states(self._batches.generators),
            "averages": self._averages.state_dict(),
            "observed": self._schedulers.observed,
            "buffer_broadcasts": buffer_broadcasts(self._held.modules.values()),
        }

    def _changed_settings(self, manifest: dict[str, Any], saved: contents.Saved) -> list[str]:
        monitors = self._schedulers.monitors
        return [
            *changed_identity(manifest, self._identity()),
            *differences(manifest.get("monitor", monitors), monitors, "monitor"),
            *(f"it has no state named {name!r}" for name in contents.added_state(self._held, saved)),
        ]

    def _allow(self, path: Path, found: list[str]) -> bool:
        """Whether anything has changed on any rank, which only `new_settings` allows."""
        found = next(filter(None, world().all_gather(found)), [])
        if found and not self._options.new_settings:
            raise GradtightError(
                f"{path} is from a run with other settings: {listed(found)}. Pass new_settings=True to go on "
                "with the new ones, undo the change, or choose another folder."
            )
        self.is_outdated |= bool(found)
        return bool(found)

    def _find_place(self, path: Path, saved: contents.Saved, ranks: int) -> None:
        (tree, tensors), batches = saved, self._batches
        self._place = tree["data"]["epoch"], tree["data"]["taken"]
        decode = Decoder(tensors, self._held.device).decode
        if ranks == world_size():
            # The data's appearance first: another loader's state may not fit this one.
            found = batches.appearance.difference(decode(tree["data"].get("appearance")))
            state = {} if any(world().all_gather(found)) else decode(tree["data"], batches.state_dict(), "data")
            found = found or batches.difference(state)
        else:
            old = {key: decode(tree["data"].get(key)) for key in ("epoch", "taken", "appearance")}
            state, found = place_on_other_ranks(old, batches, ranks)
        if self._allow(path, [f"the data differs: {found}"] if found else []):
            batches.start_anew(*self._place)
        else:
            batches.load_state_dict(state)

    def _go_on_live(self, saved: contents.Saved, step: int) -> None:
        tree, tensors = saved
        if self._held.engine.step_count == step:
            self._load_loop(saved)  # So whatever was drawn between two fits does not change the run.
        else:
            self._schedulers.observed = Decoder(tensors, self._held.device).decode(tree.get("observed", {}))

    def _load(self, path: Path, saved: list[contents.Saved], manifest: dict[str, Any], changes: Changes) -> None:
        own = saved[rank() % len(saved)]
        if manifest["ranks"] == world_size():
            contents.load_extras(self._held, own)
            contents.load_networks(self._held, own, renewed=changes.rescheduled)
            self._load_loop(own)
        else:
            self._load_from_other_ranks(path, saved, manifest["step"], changes)
        changes.apply(self._schedulers.observed)
        self._held.engine.step_count, self.owed = manifest["step"], manifest.get("owed")
        self._loaded = path, own
        self.is_outdated |= bool(self.owed)

    def _load_loop(self, saved: contents.Saved) -> None:
        tree, decode = saved[0], Decoder(saved[1], self._held.device).decode
        self._averages.load_state_dict(decode(tree["averages"]))
        self._schedulers.observed = decode(tree.get("observed", {}))
        set_buffer_broadcasts(self._held.modules.values(), tree["buffer_broadcasts"])
        generators = self._batches.generators
        if not self._batches.is_resumed:  # Other data has generators of its own.
            generators = {name: each for name, each in generators.items() if not name.startswith("loader")}
        set_states(generators, decode(tree["random"]))

    def _load_from_other_ranks(self, path: Path, saved: list[contents.Saved], step: int, changes: Changes) -> None:
        # Saved generators would give new ranks an old rank's numbers, so all go by the program's own seeds.
        with preserved(self._batches.generators):
            contents.load_extras(self._held, saved[rank() % len(saved)])
            contents.load_networks(self._held, saved[0], windows=saved, renewed=changes.rescheduled)
        branch(self._batches.generators, step)
        tree, decode = saved[0][0], Decoder(saved[0][1], self._held.device).decode
        self._schedulers.observed = decode(tree.get("observed", {}))
        if rank() == 0:
            self._averages.load_state_dict(decode(tree["averages"]))
            warnings.warn(
                f"{path} was written by {len(saved)} rank(s) and resumes on {world_size()}. Weights, "
                "optimizers, schedulers and the place in the data carry over, but the run is no longer "
                "exact: random numbers and the split of the data differ, all ranks get rank 0's buffers, and "
                "each takes Engine(state=...) from one old rank.",
                GradtightWarning,
                stacklevel=2,
            )
