"""State that a run changes and the user did not name: a target network, a running mean, flags and modes."""

import zlib
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler

from gradtight._torch.modules import MODULE_FIELDS, forward_hooks, forward_pre_hooks, non_persistent_buffers
from gradtight._torch.optim import nested_schedulers
from gradtight._torch.tensors import version_of
from gradtight._torch.unwrapping import plain_names, reshard
from gradtight.errors import GradtightError
from gradtight.training.distributed.world import world
from gradtight.training.dtensors import local
from gradtight.training.fit.checkpoints.decoding import Saved
from gradtight.training.fit.checkpoints.encoding import Encoder, module_state
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.fingerprint import alike, fingerprint
from gradtight.training.fit.data.sources import parts_of
from gradtight.training.fit.state.differences import listed, shared_differences
from gradtight.training.fit.state.engine_state import EngineState, by_class
from gradtight.training.fit.state.registry import Entry, Registry
from gradtight.training.fit.state.search import Search, holds_variables, is_the_users, members_of
from gradtight.training.fit.state.settings import plain
from gradtight.training.fit.state.variables import Variables, bears_on_training


class Unnamed:
    """Saves only what has changed since `fit` began, so a frozen teacher takes no room.

    `changed` names that, and `schedules` has the first state of schedulers that no Updater steps. Both outlast a fit.
    """

    def __init__(self, live: EngineState, batches: Batches, changed: set[str], schedules: dict[str, Any]) -> None:
        self._live, self._batches, self._changed, self._schedules = live, batches, changed, schedules
        self._search_anew()
        things = self._search.things
        self._marks = {path: _mark(thing) for path, thing in things.items()}
        self._first_flags = {path: getattr(*place) for path, place in self._flags.items()}
        self._constants = {path: fingerprint(values) for path in things if (values := _constants(path, things[path]))}
        for path, thing in things.items():
            if isinstance(thing, LRScheduler):
                schedules.setdefault(path, plain(thing.state_dict()))
        # After a load: how the program differs, in what bears on training.
        self.differences: list[str] = []
        self.registry = Registry(
            schedules=Entry(lambda: schedules, self._check_schedules),
            variables=Entry(lambda: self._values, self._load_variables),
            unsaved=Entry(lambda: self._lost, self._check_unsaved),
            unnamed=Entry(self._changed_things, self._load_things),
            constants=Entry(
                lambda: {p: c for p, c in self._constants.items() if p not in changed}, self._check_constants
            ),
            flags=Entry(lambda: {p: getattr(*at) for p, at in self._flags.items() if p in changed}, self._load_flags),
        )

    def note_start(self) -> None:
        """What `fit_start` has made or changed counts as changed by the run."""
        self._search_anew()
        self._marks = dict.fromkeys(self._search.things) | self._marks
        self._note_changes()
        self._variables = Variables(self._search, self._changed)

    def agree_on_changes(self) -> None:
        """Before a save, on all ranks: saving a sharded tensor takes them all."""
        self._search_anew()
        self._note_changes()
        self._changed.update(*world().all_gather(self._changed))
        self._values, self._lost = self._variables.collect(self._search)

    def _note_changes(self) -> None:
        for path, thing in self._search.things.items():
            # A tensor or a callback's network that appears later is a result: a logged loss, a copy of the best.
            is_new_network = isinstance(thing, nn.Module) and bears_on_training(path)
            is_watched = path not in self._changed and (path in self._marks or is_new_network)
            if is_watched and _mark(thing) not in (None, self._marks.get(path)):
                self._changed.add(path)
        self._changed.update(path for path, at in self._flags.items() if getattr(*at) != self._first_flags.get(path))

    def _changed_things(self) -> dict[str, Any]:
        return {path: _state(thing) for path, thing in self._search.things.items() if path in self._changed}

    def _check_schedules(self, saved: Saved) -> None:
        for path, settings in saved.tree.items():
            if changed := shared_differences(settings, self._schedules.get(path, settings), path):
                raise GradtightError(
                    f"{listed(changed)}, and fit cannot replay a scheduler that it does not step. Undo the change, or "
                    "give the scheduler to its Updater and pass new_settings=True."
                )

    def _load_variables(self, saved: Saved) -> None:
        self._variables.restore(self._search, saved)
        self._search_anew()

    def _check_unsaved(self, saved: Saved) -> None:
        way_out = "put it in the loader, or in an object with state_dict() in Engine(state=...)"
        self.differences += [f"{path} could not be saved and starts anew ({way_out})" for path in saved.tree]

    def _load_things(self, saved: Saved) -> None:
        for path in saved.tree:
            thing = self._search.things.get(path)
            if isinstance(thing, nn.Module):
                saved.load_module(path, thing)
            elif thing is not None:
                value = saved[path].decode(thing, in_place=True)
                if value is not thing and isinstance(thing, Tensor):
                    thing.data = value  # It has another shape by now, as a queue that grows has.
            elif bears_on_training(path):
                self.differences.append(f"the run changed {path}, which this program lacks (create it before fit)")
        self._changed.update(saved.tree)

    def _check_constants(self, saved: Saved) -> None:
        way_out = "seed it, or have it saved as a buffer or in Engine(modules=...)"
        for path, mark in saved.decode().items():
            if path in self._constants and not alike(mark, self._constants[path]):
                self.differences.append(f"{path} has other weights ({way_out})")

    def _load_flags(self, saved: Saved) -> None:
        for path, place in self._flags.items():
            if path in saved:
                setattr(*place, saved.tree[path])
        self._changed.update(saved.tree)

    def _search_anew(self) -> None:
        live, engine, loader = self._live, self._live.engine, parts_of(self._batches.loader)
        known = [engine, engine.state, *engine.state.values(), *loader.values(), *self._batches.generators.values()]
        for updater in engine.updaters.values():
            known += [updater, updater.scaler, updater.optimizer, updater.inner_optimizer]
            known += nested_schedulers(updater.scheduler)
        self._search = search = Search([*known, *_trained(live)])
        search.follow(
            {f"phases.{phase.name}": phase.loss for phase in engine.phases}
            | {"forward": engine.forward}
            | {f"phases.{phase.name}.when": phase.when for phase in engine.phases}
        )
        _follow_layers(search, live.modules | search.things)
        earlier = set(search.things)
        # By class and not by position, so that other callbacks can come and go.
        search.follow({f"callbacks.{name}": each for name, each in by_class(engine.callbacks).items()})
        _follow_layers(search, {path: thing for path, thing in search.things.items() if path not in earlier})
        if any(id(part) in search.met for part in loader.values() if part is not None):  # As for a curriculum.
            search.holders |= {path: part for path, part in loader.items() if holds_variables(part)}
        networks = {path: each for path, each in (live.modules | search.things).items() if isinstance(each, nn.Module)}
        reshard(networks.values())
        self._flags = _flags(live, networks)


def runs_trained_network(loader: Any, live: EngineState) -> bool:
    """As a loader of rollouts does, whose batches then change with the weights."""
    search = Search(_trained(live))
    search.follow(parts_of(loader))
    return not search.met.isdisjoint(search.known)


def _trained(live: EngineState) -> list[Any]:
    return [*live.parameters, *(each for module in live.modules.values() for each in members_of(module))]


def _follow_layers(search: Search, networks: dict[str, Any]) -> None:
    """What a state dict leaves out: a dropout's `p`, hooks, and the attributes and other buffers of own classes."""
    roots: dict[str, Any] = {}
    for name, network in networks.items():
        layers = plain_names(network, dict(network.named_modules())) if isinstance(network, nn.Module) else {}
        for inner, layer in layers.items():
            path = f"modules.{name}.{inner}"
            hooks = filter(is_the_users, [*forward_pre_hooks(layer).values(), *forward_hooks(layer).values()])
            roots |= {f"{path}.hooks.{index}": hook for index, hook in enumerate(hooks)}
            if any(map(is_the_users, type(layer).__mro__)):  # FSDP2 makes a subclass.
                own = {key: value for key, value in vars(layer).items() if key not in MODULE_FIELDS}
                roots |= {f"{path}.{key}": value for key, value in (own | {"class": type(layer)}).items()}
                buffers = {f"{path}.{key}": getattr(layer, key, None) for key in non_persistent_buffers(layer)}
                search.things |= {key: buffer for key, buffer in buffers.items() if buffer is not None}
                search.holders[path] = layer
            elif type(layer).__module__.startswith("torch.nn.modules."):
                search.holders[path] = layer
    earlier = set(search.things)
    search.follow(roots)
    for path in search.things.keys() - earlier:
        if getattr(search.things[path], "requires_grad", False):  # An activation, or a weight made by a forward.
            del search.things[path]


def _flags(live: EngineState, networks: dict[str, nn.Module]) -> dict[str, tuple[Any, str]]:
    """Each as the object that has it, and the attribute's name."""
    places: list[tuple[str, Any, str]] = []
    places += [(f"phases.{each.name}", each, flag) for each in live.engine.phases for flag in ("every", "start")]
    places += [(f"parameters.{name}", each, "requires_grad") for name, each in live.bare_parameters.items()]
    for name, network in networks.items():
        for flag, parts in (("training", network.named_modules()), ("requires_grad", network.named_parameters())):
            named = plain_names(network, dict(parts))
            places += [(f"{name}.{path}".rstrip("."), part, flag) for path, part in named.items()]
    return {f"{path}:{flag}": (owner, flag) for path, owner, flag in places}


def _state(thing: Any) -> Any:
    return module_state(thing) if isinstance(thing, nn.Module) else thing


def _constants(path: str, thing: Any) -> list[Tensor]:
    """What the program must make alike each time: a teacher's weights, or a layer's random Fourier features."""
    if not bears_on_training(path):
        return []
    if isinstance(thing, nn.Module):
        return [each for each in thing.parameters() if not nn.parameter.is_lazy(each)]
    return [thing] if isinstance(thing, Tensor) and path.startswith("modules.") else []


def _mark(thing: Any) -> Any:
    """It changes when the thing does, also through `.data`, which no version counts. None if it cannot be saved."""
    if isinstance(thing, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(thing).data) if thing.dtype.kind in "biufc" else None
    encoder = Encoder()
    try:
        tree = encoder.encode(_state(thing), "")
    except GradtightError:
        return None
    tensors = encoder.tensors.values()
    # A fingerprint only samples a large tensor, and may miss a write to a few rows.
    versions = [version_of(tensor) for tensor in tensors if not tensor.is_inference()]
    return tree, versions, [fingerprint(local(tensor.detach())) for tensor in tensors]
