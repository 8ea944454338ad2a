"""What must be the same for a checkpoint to be this run's, and how it differs."""

import json
import os
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from gradtight._torch.unwrapping import plain_names, reshard
from gradtight.errors import GradtightError
from gradtight.training.fit.checkpoints.encoding import DEEPEST
from gradtight.training.fit.state.differences import differences, listed
from gradtight.training.fit.state.engine_state import EngineState
from gradtight.training.updater.updater import Updater


def identity(live: EngineState, config: Mapping[str, Any] | None) -> dict[str, Any]:
    """The manifest's description of a run, as JSON would give it back."""
    reshard(live.modules.values())
    _check_depth(config, DEEPEST)
    described = {
        "config": dict(config or {}),
        "modules": {name: _module(module) for name, module in live.modules.items()},
        "updaters": {name: _updater(updater) for name, updater in live.engine.updaters.items()},
        "order": _order(live),
        "callbacks": dict.fromkeys(live.stateful_callbacks, "present"),
        "settings": {name: _settings(updater) for name, updater in live.engine.updaters.items()},
    }
    try:
        result: dict[str, Any] = json.loads(json.dumps(described, default=os.fspath))
    except (TypeError, ValueError) as error:
        raise GradtightError("fit's config may hold only what JSON can, and paths.") from error
    return result


def check_identity(path: Path, saved: dict[str, Any], now: dict[str, Any]) -> None:
    """Refuse what the saved weights and moments would not fit."""
    for part in ("modules", "updaters", "order"):
        found = differences(saved.get(part, now[part]), now[part], part)
        settings = tuple(f"updaters.{name}.scheduler " for name in now["updaters"])
        if found := [each for each in found if not each.startswith(settings)]:
            raise GradtightError(
                f"{path} is from a different run: {listed(found)}. Undo the change, or choose another folder."
            )


def changed_identity(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """What `new_settings` allows to differ."""
    return [each for part in ("config", "updaters", "callbacks") for each in differences(saved[part], now[part], part)]


def add_missing_groups(live: EngineState, saved: dict[str, Any]) -> None:
    """Give the optimizers the parameter groups that the saved run had added on its way."""
    names = _names(live)
    by_name = {name: parameter for parameter, name in names.items()}
    for name, updater in live.engine.updaters.items():
        order = list(saved.get("order", {}).get(name, {}).values())
        now = [names.get(each) for each in updater.parameters()]
        added = order[len(now) :]
        if added and order[: len(now)] == now and by_name.keys() >= set(added):
            missing = (by_name[each] for each in added)
            for size in saved["updaters"][name]["groups"][len(updater.optimizer.param_groups) :]:
                updater.optimizer.add_param_group({"params": list(islice(missing, size))})
            if "program" not in saved:  # Version 0.1 kept no flags, and a layer that joins an optimizer is to train.
                for each in added:
                    by_name[each].requires_grad_()


def _check_depth(value: Any, levels: int) -> None:
    if not levels:
        raise GradtightError(f"fit's config contains itself, or is nested more than {DEEPEST} deep.")
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            _check_depth(item, levels - 1)


def _names(live: EngineState) -> dict[Tensor, str]:
    return {
        parameter: f"{module_name}.{name}"
        for module_name, module in live.modules.items()
        for name, parameter in plain_names(module, dict(module.named_parameters())).items()
    }


def _order(live: EngineState) -> dict[str, dict[str, str | None]]:
    """An optimizer's state goes by position, so parameters of one shape must not change places."""
    names = _names(live)
    return {
        name: {str(index): names.get(parameter) for index, parameter in enumerate(updater.parameters())}
        for name, updater in live.engine.updaters.items()
    }


def _module(module: nn.Module) -> dict[str, str]:
    # Buffers' shapes are left to the module, which may resize them as it loads.
    entries = dict.fromkeys(module.state_dict(), "present")
    entries |= {name: _tensor(p) for name, p in module.named_parameters(remove_duplicate=False)}
    for name, layer in module.named_modules():
        if type(layer).__module__.startswith("torch.nn.modules.") and not any(True for _ in layer.children()):
            entries[name] = type(layer).__name__ if not list(layer.parameters()) else ""
    return {name: text for name, text in plain_names(module, entries).items() if text}


def _updater(updater: Updater) -> dict[str, Any]:
    return {
        "optimizer": type(updater.optimizer).__name__,
        "scheduler": updater.scheduler and type(updater.scheduler).__name__,
        "groups": [len(group["params"]) for group in updater.optimizer.param_groups],
        "parameters": {str(index): _tensor(p) for index, p in enumerate(updater.parameters())},
    }


def _settings(updater: Updater) -> dict[str, Any]:
    defaults = getattr(updater.optimizer, "defaults", {})
    return {name: str(value) for name, value in defaults.items() if name in ("lr", "betas", "weight_decay")}


def _tensor(tensor: Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        raise GradtightError("A lazy module cannot be checkpointed before it has run. Call it once before fit.")
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
