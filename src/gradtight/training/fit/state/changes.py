"""How the program's settings differ from a checkpoint's, and putting the new ones in force."""

import copy
import math
import warnings
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR, LRScheduler

from gradtight._torch.optim import LAST_RATES, PRIVATE_SCHEDULER_SETTINGS, SCALER_POSITION
from gradtight.errors import GradtightError
from gradtight.training.engine.ema import EMA
from gradtight.training.fit.checkpoints.decoding import Saved
from gradtight.training.fit.state.differences import differences, shared_differences
from gradtight.training.fit.state.engine_state import EngineState
from gradtight.training.fit.state.search import Search, is_the_users
from gradtight.training.fit.state.settings import Settings, is_torchs, plain

# What schedulers write into a parameter group as they go.
_SCHEDULED = {"lr", "momentum", "betas"}
# The attributes of torch's schedulers that are their position and not their settings, besides the private ones.
_POSITION = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i"}
# A rate may have been kept in a 32-bit tensor.
_SAME_RATE = 1e-6


class Changes:
    """`found` names them. A setting that is unchanged keeps the value that the run has moved it to."""

    def __init__(self, live: EngineState, settings: Settings, manifest: dict[str, Any], saved: Saved) -> None:
        self._live, self._settings, self._manifest, self._saved = live, settings, manifest, saved
        self.found: list[str] = []
        self.rescheduled: set[str] = set()
        self._keys: dict[str, list[set[str]]] = {}  # Of each parameter group, those that take the program's value.
        self._scalers = {name: u.scaler.state_dict() for name, u in live.engine.updaters.items() if u.scaler}
        self._are_expected = False

    def find(self, *, are_expected: bool) -> None:
        self._are_expected = are_expected
        old, new = self._manifest.get("program"), self._settings.described
        if old:
            for part, settings in new["general"].items():
                self.found += differences(old["general"][part], settings, part)
        for name in self._live.engine.updaters:
            self._compare(name, old, new)

    def apply(self, observed: dict[str, list[float]]) -> None:
        """After the checkpoint is loaded. `observed` is what each plateau scheduler had been shown."""
        for name, updater in self._live.engine.updaters.items():
            groups = zip(
                updater.optimizer.param_groups, self._settings.groups[name], self._keys.get(name, ()), strict=False
            )
            for group, given, keys in groups:
                _set_group(group, given, keys | _SCHEDULED if name in self.rescheduled else keys)
                _start_maxima(updater.optimizer, group)
            if name in self.rescheduled and updater.scheduler is not None:
                self._catch_up(name, observed.get(name, []))
            if self.found and updater.scaler and name in self._scalers:
                position = {key: updater.scaler.state_dict()[key] for key in SCALER_POSITION}
                updater.scaler.load_state_dict(self._scalers[name] | position)

    def _compare(self, name: str, old: dict[str, Any] | None, new: dict[str, Any]) -> None:
        rates, reached = new["rates"][name], self._reached(name)
        if old and old["step"] == new["step"]:
            before = old["rates"][name]
            # The program may have loaded the optimizer itself, or use the one that the earlier fit has moved.
            same_functions = before["functions"] == rates["functions"]
            if same_functions and _changed(before, rates, name) and not _changed(reached, rates, name):
                new["rates"][name] = before
                return
        else:
            before = self._what_stood_still(name, reached) | {"functions": self._old_functions(name, old, reached)}
        self.found += _changed(before, rates, name)
        self._keys[name] = [
            {key for key, value in before["groups"].get(index, {}).items() if group.get(key, value) != value}
            for index, group in rates["groups"].items()
        ]
        moves_rates = any(key.endswith(("lr", "momentum")) for keys in self._keys[name] for key in keys)
        updater = self._live.engine.updaters[name]
        kind = updater.scheduler and type(updater.scheduler).__name__
        if (
            kind != self._manifest["updaters"][name]["scheduler"]
            or self._old_interval(name) != updater.scheduler_interval
            or _changed(before | {"groups": {}}, rates, name)
            or (kind and moves_rates)
        ):
            self.rescheduled.add(name)
            self._keys[name] = [
                keys | {key for key in group if key.endswith(("_lr", "_momentum"))}
                for keys, group in zip(self._keys[name], rates["groups"].values(), strict=True)
            ]

    def _reached(self, name: str) -> dict[str, Any]:
        """The groups and the scheduler as the run left them."""
        state = self._saved.tree["updaters"][name]
        groups = [_without_objects(group) for group in state["optimizer"].get("param_groups", [])]
        groups, scheduler = replace(self._saved, tree=[groups, _without_objects(state["scheduler"])]).decode()
        return {"groups": plain(dict(enumerate(groups))), "scheduler": plain(scheduler)}

    def _what_stood_still(self, name: str, reached: dict[str, Any]) -> dict[str, Any]:
        """Where the settings at the start are not on record, as in version 0.1: those that nothing can have moved.

        With `new_settings`, what a callback may have moved counts as changed too.
        """
        updater, groups = self._live.engine.updaters[name], reached["groups"]
        keys = {key for group in groups.values() for key in group}
        if not is_torchs(updater.optimizer):
            keys &= _SCHEDULED | {"initial_lr", "weight_decay", "eps"}  # Its other entries may be its state.
        if self._manifest["updaters"][name]["scheduler"] is not None:
            keys -= _SCHEDULED
        defaults = getattr(updater.optimizer, "defaults", {})
        compared = [keys] * len(groups)
        if not (self._are_expected or is_torchs(updater.optimizer)):
            compared = [keys & {"initial_lr"}] * len(groups)
        elif not self._are_expected and _may_move_rates(self._live.engine.callbacks):
            # Where a group has the default, the record of that will do. A value of its own has no other witness.
            own = (
                {k for k, v in each.items() if plain(v) != plain(defaults.get(k))}
                for each in self._settings.groups[name]
            )
            compared = [keys & each for each in own]
        pairs = zip(groups.items(), compared, strict=False)
        groups = {index: {key: group[key] for key in each & group.keys()} for (index, group), each in pairs}
        # The optimizer's defaults are on record, as text.
        for key, text in self._manifest["settings"][name].items():
            if str(defaults.get(key)) != text:
                groups = {index: {key: text} | each for index, each in groups.items()}
        is_known = is_torchs(updater.scheduler) or self._are_expected
        return {"groups": groups} | ({"scheduler": _without_position(reached["scheduler"])} if is_known else {})

    def _old_functions(self, name: str, old: dict[str, Any] | None, reached: dict[str, Any]) -> Any:
        """Of a LambdaLR, version 0.1 shows one value: the last."""
        scheduler, state = self._live.engine.updaters[name].scheduler, reached["scheduler"]
        if not old and type(scheduler) is LambdaLR and self._manifest["updaters"][name]["scheduler"] == "LambdaLR":
            for function, base, last in zip(scheduler.lr_lambdas, state["base_lrs"], state[LAST_RATES], strict=False):
                if not math.isclose(base * float(function(state["last_epoch"])), last, rel_tol=_SAME_RATE):
                    return f"one that gives the rate {last} at step {state['last_epoch']}"
        return (old or self._settings.described)["rates"][name]["functions"]

    def _old_interval(self, name: str) -> Any:
        program = self._manifest.get("program", self._settings.described)
        return program["general"]["updaters"][name]["scheduler_interval"]

    def _catch_up(self, name: str, observed: list[float]) -> None:
        updater = self._live.engine.updaters[name]
        if name in self._settings.scheduler_states:  # An earlier fit on this Engine may have moved it.
            updater.scheduler.load_state_dict(copy.deepcopy(self._settings.scheduler_states[name]))
        if updater.scheduler_interval == "plateau":
            reached = self._reached(name)
            shown = (reached["scheduler"] or {}).get("last_epoch", 0)
            if self._old_interval(name) == "plateau" and len(observed) < shown:
                self._carry_over_plateau(name, reached)
                return
            steps: list[tuple[float, ...]] = [(value,) for value in observed]
        else:
            steps = [()] * self._scheduler_steps(name)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of a scheduler that steps before its optimizer.
            try:
                for arguments in steps:
                    updater.scheduler.step(*arguments)
            except (ValueError, IndexError) as error:
                raise GradtightError(
                    f"The new schedule of {name!r} cannot take the {len(steps)} steps that the run has: {error}"
                ) from error

    def _carry_over_plateau(self, name: str, reached: dict[str, Any]) -> None:
        """Version 0.1 did not keep the values that it was shown. So its position and its reductions stay."""
        updater = self._live.engine.updaters[name]
        vars(updater.scheduler).update({key: value for key, value in reached["scheduler"].items() if key in _POSITION})
        updater.scheduler.best = float(updater.scheduler.best)
        default = float(self._manifest["settings"][name]["lr"])
        for group, old in zip(updater.optimizer.param_groups, reached["groups"].values(), strict=True):
            group["lr"] = old["lr"] * updater.optimizer.defaults["lr"] / default

    def _scheduler_steps(self, name: str) -> int:
        interval, tree = self._live.engine.updaters[name].scheduler_interval, self._saved.tree
        old = tree["updaters"][name]["scheduler"] or {}
        # The old scheduler's own count leaves out skipped batches.
        if interval == self._old_interval(name) and type(old.get("last_epoch")) is int:
            new = self._settings.described["rates"][name]["scheduler"] or {}
            return int(old["last_epoch"] - new.get("last_epoch", 0))
        counts = {"update": tree["updaters"][name]["updates"], "batch": self._manifest["step"]}
        return int(counts.get(interval, tree["data"]["epoch"]))


def _may_move_rates(callbacks: list[Any]) -> bool:
    """Whether one is a library's, names `param_groups`, or can get at a scheduler."""
    others = [each for each in callbacks if not isinstance(each, EMA)]
    search = Search(())
    search.follow({str(index): each for index, each in enumerate(others)})
    has_scheduler = any(isinstance(each, LRScheduler) for each in search.things.values())
    return has_scheduler or bool(search.read & {"param_groups", "step_scheduler"}) or not all(map(is_the_users, others))


def _changed(before: dict[str, Any], now: dict[str, Any], name: str) -> list[str]:
    return [each for part in before for each in shared_differences(before[part], now[part], f"{name}.{part}")]


def _without_objects(encoded: Any) -> Any:
    """An encoded object's state in its place, so that it can be decoded without the object."""
    if isinstance(encoded, list):
        return [_without_objects(item) for item in encoded]
    if not isinstance(encoded, dict):
        return encoded
    if encoded.get("$") in ("object", "generator"):
        return _without_objects(encoded["state"])
    return {key: _without_objects(item) for key, item in encoded.items()}


def _without_position(state: Any) -> Any:
    if isinstance(state, list):
        return [_without_position(item) for item in state]
    if not isinstance(state, dict):
        return state
    return {
        key: _without_position(item)
        for key, item in state.items()
        if key in PRIVATE_SCHEDULER_SETTINGS or not (key in _POSITION or key.startswith("_"))
    }


def _set_group(group: dict[str, Any], given: dict[str, Any], keys: set[str]) -> None:
    for key in keys & given.keys():
        group[key] = given[key].clone() if isinstance(given[key], Tensor) else given[key]


def _start_maxima(optimizer: Any, group: dict[str, Any]) -> None:
    """Adam makes AMSGrad's maxima only at its first step."""
    if group.get("amsgrad"):
        for state in (optimizer.state.get(parameter, {}) for parameter in group["params"]):
            if "exp_avg_sq" in state and "max_exp_avg_sq" not in state:
                state["max_exp_avg_sq"] = state["exp_avg_sq"].clone()
