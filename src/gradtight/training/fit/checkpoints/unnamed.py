"""State that a run changes and the user did not name: a target network, a running mean, flags and modes."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradtight._torch.unwrapping import plain_names, reshard, submodules
from gradtight.errors import GradtightError
from gradtight.training.distributed.world import world
from gradtight.training.dtensors import local
from gradtight.training.fit.checkpoints.contents import Saved, load_module
from gradtight.training.fit.checkpoints.decoding import Decoder
from gradtight.training.fit.checkpoints.encoding import Encoder
from gradtight.training.fit.checkpoints.identity import listed
from gradtight.training.fit.checkpoints.reach import is_the_users, reachable
from gradtight.training.fit.checkpoints.settings import plain, shared_differences
from gradtight.training.fit.checkpoints.variables import Variables
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.fingerprint import Fingerprint, alike, fingerprint
from gradtight.training.fit.data.sources import parts_of
from gradtight.training.fit.registry import Inventory

# The paths that begin so are within reach of a loss or the forward, and so bear on the gradients.
_TRAINING = ("phases.", "forward")


class Unnamed:
    """Saves only what has changed since `fit` began, so a frozen teacher takes no room.

    `moved` names that, and `schedules` has the first state of schedulers that no Updater steps. Both outlast a fit.
    """

    def __init__(self, held: Inventory, batches: Batches, moved: set[str], schedules: dict[str, Any]) -> None:
        self._held, self._batches, self._moved, self._schedules = held, batches, moved, schedules
        self._holders: dict[str, Any] = {}
        things = self._things()
        self._marks = {path: _mark(thing) for path, thing in things.items()}
        self._first_flags = {path: getattr(*place) for path, place in self._flags(things).items()}
        self._constants = {
            path: _weights(thing)
            for path, thing in things.items()
            if isinstance(thing, nn.Module) and path.startswith(_TRAINING)
        }
        for path, thing in things.items():
            if isinstance(thing, LRScheduler):
                schedules.setdefault(path, plain(thing.state_dict()))

    def note_start(self) -> None:
        """What `fit_start` has made or changed counts as changed by the run."""
        things = self._things()
        self._marks = dict.fromkeys(things) | self._marks
        self._note_moves(things)
        self._variables = Variables(self._holders, self._moved)

    def state_dict(self) -> dict[str, Any]:
        """All ranks call it."""
        things = self._things()
        self._note_moves(things)
        self._moved.update(*world().all_gather(self._moved))  # Saving a sharded tensor takes all ranks.
        return {
            "unnamed": {path: _state(thing) for path, thing in things.items() if path in self._moved},
            "variables": self._variables.changed(self._holders, lambda path: path.startswith(_TRAINING)),
            "schedules": self._schedules,
            "constants": {path: mark for path, mark in self._constants.items() if path not in self._moved},
            "flags": {path: getattr(*place) for path, place in self._flags(things).items() if path in self._moved},
        }

    def load(self, saved: Saved) -> list[str]:
        """Returns how the program differs, in what bears on training."""
        (tree, tensors), found = saved, []
        for path, settings in tree.get("schedules", {}).items():
            if changed := shared_differences(settings, self._schedules.get(path, settings), path):
                raise GradtightError(
                    f"{listed(changed)}, and fit cannot replay a scheduler that it does not step. Undo the change, or "
                    "give the scheduler to its Updater and pass new_settings=True."
                )
        self._variables.restore(self._holders, Decoder(tensors, self._held.device).decode(tree.get("variables", {})))
        things = self._things()
        decoder = Decoder(tensors, self._held.device, in_place=True)
        for path, state in tree.get("unnamed", {}).items():
            thing = things.get(path)
            if isinstance(thing, nn.Module):
                load_module(path, thing, state, Decoder(tensors, self._held.device))
            elif thing is not None and (value := decoder.decode(state, thing, path)) is not thing:
                # It has another shape by now, as a queue that grows has.
                thing.data = value
            elif thing is None and path.startswith(_TRAINING):
                found.append(f"the run changed {path}, which this program lacks (create it before fit)")
        for path, mark in tree.get("constants", {}).items():
            if path in self._constants and not alike(decoder.decode(mark), self._constants[path]):
                found.append(f"{path} has other weights (to have them saved, name it in Engine(modules=...))")
        flags = self._flags(things)
        for path, value in tree.get("flags", {}).items():
            if path in flags:
                setattr(*flags[path], value)
        self._moved.update(tree.get("unnamed", {}), tree.get("flags", {}))
        return found

    def _note_moves(self, things: dict[str, Any]) -> None:
        for path, thing in things.items():
            # A tensor or a callback's network that appears later is a result: a logged loss, a copy of the best.
            is_new_network = isinstance(thing, nn.Module) and path.startswith(_TRAINING)
            if path not in self._moved and (path in self._marks or is_new_network):
                mark = _mark(thing)
                if mark is not None and mark != self._marks.get(path):
                    self._moved.add(path)
        for path, place in self._flags(things).items():
            if getattr(*place) != self._first_flags.get(path):
                self._moved.add(path)

    def _things(self) -> dict[str, Any]:
        """Searches anew, for the holders of variables too."""
        engine, modules = self._held.engine, submodules(self._held.modules.values())
        known = [engine, engine.state, *engine.state.values(), *modules, *self._held.parameters]
        known += [*parts_of(self._batches.loader).values(), *self._batches.generators.values()]
        known += [each for module in self._held.modules.values() for each in (*module.parameters(), *module.buffers())]
        for updater in engine.updaters.values():
            known += [
                updater,
                updater.scaler,
                updater.optimizer,
                updater.inner_optimizer,
                *_schedulers(updater.scheduler),
            ]
        roots: dict[str, Any] = {f"phases.{phase.name}": phase.loss for phase in engine.phases}
        roots["forward"] = engine.forward
        roots |= {f"phases.{phase.name}.when": phase.when for phase in engine.phases}
        things, holders = reachable(roots, known)
        known += [*holders.values()]
        known += [inner for thing in things.values() for inner in _with_contents(thing)]
        for callback in engine.callbacks:
            # By class and not by position, so that other callbacks can come and go.
            name = f"callbacks.{type(callback).__name__}"
            while name in roots:
                name += "'"
            roots[name] = callback
        more, others = reachable({name: root for name, root in roots.items() if name.startswith("callbacks.")}, known)
        things |= more
        self._holders = holders | others | self._layers(things)
        reshard(thing for thing in things.values() if isinstance(thing, nn.Module))
        return things

    def _layers(self, things: dict[str, Any]) -> dict[str, nn.Module]:
        """Those whose attributes are the user's business, such as a dropout's `p`. A wrapper's are not."""
        return {
            f"modules.{name}.{path}": layer
            for name, network in (self._held.modules | things).items()
            if isinstance(network, nn.Module)
            for path, layer in plain_names(network, dict(network.named_modules())).items()
            if is_the_users(type(layer)) or type(layer).__module__.startswith("torch.nn.modules.")
        }

    def _flags(self, things: dict[str, Any]) -> dict[str, tuple[Any, str]]:
        """Each as the object that has it, and the attribute's name."""
        owners: dict[str, Any] = {f"phases.{phase.name}": phase for phase in self._held.engine.phases}
        owners |= {f"parameters.{name}": each for name, each in self._held.bare_parameters.items()}
        for name, network in (self._held.modules | things).items():
            if isinstance(network, nn.Module):
                parts = plain_names(network, dict([*network.named_modules(), *network.named_parameters()]))
                owners |= {f"{name}.{path}".rstrip("."): part for path, part in parts.items()}
        return {f"{path}:{flag}": (owner, flag) for path, owner in owners.items() for flag in _flags_of(owner)}


def _flags_of(owner: Any) -> tuple[str, ...]:
    if isinstance(owner, nn.Module):
        return ("training",)
    return ("requires_grad",) if isinstance(owner, Tensor) else ("every", "start")


def _with_contents(thing: Any) -> list[Any]:
    return [*thing.modules(), *thing.parameters(), *thing.buffers()] if isinstance(thing, nn.Module) else [thing]


def _schedulers(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    for inner in getattr(scheduler, "_schedulers", ()):
        yield from _schedulers(inner)


def _state(thing: Any) -> Any:
    return plain_names(thing, thing.state_dict()) if isinstance(thing, nn.Module) else thing


def _weights(module: nn.Module) -> Fingerprint:
    return fingerprint([each for each in module.parameters() if not nn.parameter.is_lazy(each)])


def _mark(thing: Any) -> Any:
    """It changes when the thing does, also through `.data`, which no version counts. None if it cannot be saved."""
    encoder = Encoder()
    try:
        tree = encoder.encode(_state(thing), "")
    except GradtightError:
        return None
    tensors = encoder.tensors.values()
    # A fingerprint only samples a large tensor, and may miss a write to a few rows. Versions have no public name.
    versions = [tensor._version for tensor in tensors if not tensor.is_inference()]
    return tree, versions, [fingerprint(local(tensor.detach())) for tensor in tensors]
