"""What a checkpoint holds of an Engine, and putting it back."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from gradtight.errors import GradtightError
from gradtight.training.checkpoints.decoding import Decoder
from gradtight.training.checkpoints.tensors import sharded_like
from gradtight.training.inventory import Inventory
from gradtight.training.unwrapping import plain_names

if TYPE_CHECKING:
    from gradtight.training.updater import Updater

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


def load_networks(held: Inventory, saved: Saved, windows: Iterable[Saved] = ()) -> None:
    """Modules and Updaters. Open windows become the mean of those in `windows`, if there are any."""
    (tree, tensors), device = saved, held.device
    for name, module in held.modules.items():
        _load_module(name, module, tree["modules"][name], Decoder(tensors, device))
    Decoder(tensors, device, in_place=True).decode(tree["parameters"], held.bare_parameters)
    for name, updater in held.engine.updaters.items():
        decoder = Decoder(tensors, device, _mesh_of(updater.parameters()))
        state = decoder.decode(tree["updaters"][name], updater.state_dict() | {"window": None}, name)
        if others := [Decoder(data, device).decode(of["updaters"][name]["window"]) for of, data in windows]:
            state["window"] = _mean_window(others)
        _load_updater(updater, state)


def load_extras(held: Inventory, saved: Saved) -> None:
    """`Engine(state=...)` and callbacks, in place."""
    (tree, tensors), state = saved, held.engine.state
    if missing := [name for name in state if "$" not in tree["state"] and name not in tree["state"]]:
        raise GradtightError(
            f"The checkpoint has no state named {missing[0]!r}. Leave it out, or choose another folder."
        )
    decoder = Decoder(tensors, held.device, _mesh_of(held.parameters), in_place=True)
    decoder.decode(tree["state"], state, "state")
    decoder.decode(tree["callbacks"], held.stateful_callbacks, "callbacks")


def _mesh_of(parameters: Iterable[Tensor]) -> DeviceMesh | None:
    return next((p.device_mesh for p in parameters if isinstance(p, DTensor)), None)


def _load_module(name: str, module: nn.Module, saved: dict[str, Any], decoder: Decoder) -> None:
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


def _mean_window(windows: list[dict[str, Any]]) -> dict[str, Any]:
    sums: dict[int, Tensor] = {}
    for window in windows:
        for index, grad in window["grads"].items():
            sums[index] = sums[index] + grad if index in sums else grad
    return windows[0] | {
        "weight": sum(window["weight"] for window in windows) / len(windows),
        "grads": {index: total / len(windows) for index, total in sums.items()},
    }
