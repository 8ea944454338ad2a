"""What a checkpoint holds of an Engine, and putting it back."""

from collections.abc import Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradtight._torch.unwrapping import plain_names
from gradtight.errors import GradtightError
from gradtight.training.dtensors import sharded_like
from gradtight.training.fit.checkpoints.decoding import Decoder
from gradtight.training.fit.registry import Inventory
from gradtight.training.updater.accumulation_buffer import mean_of_windows

if TYPE_CHECKING:
    from gradtight.training.updater.updater import Updater

# One rank's encoded state, and the tensors that it refers to.
Saved = tuple[Any, Mapping[str, Tensor]]


def contents(held: Inventory) -> dict[str, Any]:
    for name, updater in held.engine.updaters.items():
        if hasattr(updater.optimizer, "consolidate_state_dict"):
            raise GradtightError(
                f"The optimizer of {name!r} gives its state to one rank only, and a checkpoint needs each rank's own. "
                "To shard an optimizer's state, use fully_shard with a plain optimizer."
            )
    return {
        "modules": {name: plain_names(m, m.state_dict()) for name, m in held.modules.items()},
        "parameters": held.bare_parameters,
        "updaters": {name: updater.state_dict() for name, updater in held.engine.updaters.items()},
        "state": held.engine.state,
        "callbacks": held.stateful_callbacks,
    }


def load_networks(held: Inventory, saved: Saved, windows: Iterable[Saved] = (), renewed: Collection[str] = ()) -> None:
    """Modules and Updaters. Open windows become the mean of those in `windows`, if there are any.

    The Updaters named in `renewed` keep the scheduler that they have.
    """
    (tree, tensors), device = saved, held.device
    for name, module in held.modules.items():
        load_module(name, module, tree["modules"][name], Decoder(tensors, device))
    Decoder(tensors, device, in_place=True).decode(tree["parameters"], held.bare_parameters)
    for name, updater in held.engine.updaters.items():
        decoder, own = Decoder(tensors, device, _mesh_of(updater.parameters())), updater.state_dict()
        # A change in any of these has been refused by now, unless it was asked for.
        kept = ["accumulate", *["scheduler"] * (name in renewed)]
        if None in (own["scaler"], tree["updaters"][name]["scaler"]):
            kept.append("scaler")
        wanted = {key: value for key, value in tree["updaters"][name].items() if key not in kept}
        state = decoder.decode(wanted, own | {"window": None}, name) | {key: own[key] for key in kept}
        if others := [Decoder(data, device).decode(of["updaters"][name]["window"]) for of, data in windows]:
            state["window"] = mean_of_windows(others)
        _load_updater(updater, state)


def added_state(held: Inventory, saved: Saved) -> list[str]:
    """The names in `Engine(state=...)` that the checkpoint lacks."""
    names = saved[0]["state"]
    return [name for name in held.engine.state if "$" not in names and name not in names]


def load_extras(held: Inventory, saved: Saved) -> None:
    """`Engine(state=...)` and callbacks, in place. Those that the checkpoint lacks stay as they are."""
    (tree, tensors), state = saved, held.engine.state
    added = {name: state[name] for name in added_state(held, saved)}
    decoder = Decoder(tensors, held.device, _mesh_of(held.parameters), in_place=True)
    decoder.decode(tree["state"], state, "state")
    state.update(added)
    for name, callback in held.stateful_callbacks.items():
        if name in tree["callbacks"]:
            decoder.decode(tree["callbacks"][name], callback, f"callbacks/{name}")


def _mesh_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    return next((p.device_mesh for p in parameters if isinstance(p, DTensor)), None)


def load_module(name: str, module: nn.Module, saved: dict[str, Any], decoder: Decoder) -> None:
    state = module.state_dict()
    for plain, key in plain_names(module, {key: key for key in state}).items():
        state[key] = decoder.decode(saved[plain], state[key], f"{name}/{plain}")
    try:
        module.load_state_dict(state)
    except RuntimeError as error:
        reason = " ".join(str(error).split())
        raise GradtightError(f"The checkpoint is of a different module {name!r}. {reason}") from error


def _load_updater(updater: "Updater", state: dict[str, Any]) -> None:
    parameters = updater.parameters()
    slots = {
        index: values
        for index, values in state["optimizer"].get("state", {}).items()
        if index in range(len(parameters)) and isinstance(values, dict)
    }
    for index, values in slots.items():
        values.update({key: sharded_like(value, parameters[index]) for key, value in values.items()})
    updater.load_state_dict(state)
    # torch casts an optimizer's state to its parameter's dtype, which would round 32-bit master copies.
    for index, values in slots.items():
        loaded = updater.optimizer.state.get(parameters[index], {})
        for key, value in values.items():
            if isinstance(value, Tensor) and getattr(loaded.get(key), "dtype", value.dtype) != value.dtype:
                loaded[key] = value
