"""State that a run changes and the user did not name: a target network, a running mean, flags and modes."""

from typing import Any

from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradtight._torch.optim import nested_schedulers
from gradtight._torch.tensors import version_of
from gradtight._torch.unwrapping import plain_names, reshard, submodules
from gradtight.errors import GradtightError
from gradtight.training.distributed.world import world
from gradtight.training.dtensors import local
from gradtight.training.fit.checkpoints.decoding import Saved
from gradtight.training.fit.checkpoints.encoding import Encoder, module_state
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.fingerprint import Fingerprint, alike, fingerprint
from gradtight.training.fit.data.sources import parts_of
from gradtight.training.fit.state.differences import listed, shared_differences
from gradtight.training.fit.state.engine_state import EngineState
from gradtight.training.fit.state.registry import Entry, Registry
from gradtight.training.fit.state.search import is_the_users, reachable
from gradtight.training.fit.state.settings import plain
from gradtight.training.fit.state.variables import Variables

# The paths that begin so are within reach of a loss or the forward, and so bear on the gradients.
_TRAINING = ("phases.", "forward")


class Unnamed:
    """Saves only what has changed since `fit` began, so a frozen teacher takes no room.

    `moved` names that, and `schedules` has the first state of schedulers that no Updater steps. Both outlast a fit.
    """

    def __init__(self, live: EngineState, batches: Batches, moved: set[str], schedules: dict[str, Any]) -> None:
        self._live, self._batches, self._moved, self._schedules = live, batches, moved, schedules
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
        self.differences: list[str] = []
        self.registry = Registry(
            schedules=Entry(lambda: schedules, self._check_schedules),
            variables=Entry(self._changed_variables, self._load_variables),
            unnamed=Entry(lambda: {p: _state(t) for p, t in self._found.items() if p in moved}, self._load_things),
            constants=Entry(
                lambda: {p: c for p, c in self._constants.items() if p not in moved}, self._check_constants
            ),
            flags=Entry(self._changed_flags, self._load_flags),
        )

    def note_start(self) -> None:
        """What `fit_start` has made or changed counts as changed by the run."""
        things = self._things()
        self._marks = dict.fromkeys(things) | self._marks
        self._note_moves(things)
        self._variables = Variables(self._holders, self._moved)

    def agree_on_changes(self) -> None:
        """Before a save, on all ranks: saving a sharded tensor takes them all."""
        self._found = self._things()
        self._note_moves(self._found)
        self._moved.update(*world().all_gather(self._moved))

    def _check_schedules(self, saved: Saved) -> None:
        for path, settings in saved.tree.items():
            if changed := shared_differences(settings, self._schedules.get(path, settings), path):
                raise GradtightError(
                    f"{listed(changed)}, and fit cannot replay a scheduler that it does not step. Undo the change, or "
                    "give the scheduler to its Updater and pass new_settings=True."
                )

    def _changed_variables(self) -> dict[str, Any]:
        return self._variables.changed(self._holders, lambda path: path.startswith(_TRAINING))

    def _load_variables(self, saved: Saved) -> None:
        self._variables.restore(self._holders, saved.decode())
        self._found = self._things()

    def _load_things(self, saved: Saved) -> None:
        for path in saved.tree:
            thing = self._found.get(path)
            if isinstance(thing, nn.Module):
                saved.load_module(path, thing)
            elif thing is not None and (value := saved[path].decode(thing, in_place=True)) is not thing:
                thing.data = value  # It has another shape by now, as a queue that grows has.
            elif thing is None and path.startswith(_TRAINING):
                self.differences.append(f"the run changed {path}, which this program lacks (create it before fit)")
        self._moved.update(saved.tree)

    def _check_constants(self, saved: Saved) -> None:
        for path, mark in saved.decode().items():
            if path in self._constants and not alike(mark, self._constants[path]):
                self.differences.append(
                    f"{path} has other weights (to have them saved, name it in Engine(modules=...))"
                )

    def _changed_flags(self) -> dict[str, Any]:
        return {path: getattr(*place) for path, place in self._flags(self._found).items() if path in self._moved}

    def _load_flags(self, saved: Saved) -> None:
        for path, place in self._flags(self._found).items():
            if path in saved:
                setattr(*place, saved.tree[path])
        self._moved.update(saved.tree)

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
        engine, modules = self._live.engine, submodules(self._live.modules.values())
        known = [engine, engine.state, *engine.state.values(), *modules, *self._live.parameters]
        known += [*parts_of(self._batches.loader).values(), *self._batches.generators.values()]
        known += [each for module in self._live.modules.values() for each in (*module.parameters(), *module.buffers())]
        for updater in engine.updaters.values():
            known += [
                updater,
                updater.scaler,
                updater.optimizer,
                updater.inner_optimizer,
                *nested_schedulers(updater.scheduler),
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
            for name, network in (self._live.modules | things).items()
            if isinstance(network, nn.Module)
            for path, layer in plain_names(network, dict(network.named_modules())).items()
            if is_the_users(type(layer)) or type(layer).__module__.startswith("torch.nn.modules.")
        }

    def _flags(self, things: dict[str, Any]) -> dict[str, tuple[Any, str]]:
        """Each as the object that has it, and the attribute's name."""
        owners: dict[str, Any] = {f"phases.{phase.name}": phase for phase in self._live.engine.phases}
        owners |= {f"parameters.{name}": each for name, each in self._live.bare_parameters.items()}
        for name, network in (self._live.modules | things).items():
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


def _state(thing: Any) -> Any:
    return module_state(thing) if isinstance(thing, nn.Module) else thing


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
    # A fingerprint only samples a large tensor, and may miss a write to a few rows.
    versions = [version_of(tensor) for tensor in tensors if not tensor.is_inference()]
    return tree, versions, [fingerprint(local(tensor.detach())) for tensor in tensors]
