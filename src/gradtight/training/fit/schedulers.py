"""The schedulers that only fit can step: by epoch, and on a plateau."""

from collections.abc import Mapping
from typing import Any

from torch.optim.lr_scheduler import ExponentialLR, LRScheduler

from gradtight.errors import GradtightError
from gradtight.training.distributed.world import world
from gradtight.training.engine.engine import BaseEngine
from gradtight.training.fit.data.sources import length_of
from gradtight.training.fit.metrics import Row
from gradtight.training.updater.updater import Updater


class Schedulers:
    def __init__(self, engine: BaseEngine, monitor: str | Mapping[str, str] | None) -> None:
        self._engine = engine
        self.monitors = {
            name: monitor.get(name) if isinstance(monitor, Mapping) else monitor for name in self._of("plateau")
        }
        # What each plateau scheduler has been shown, so that a changed one can be shown the same.
        self.observed: dict[str, list[float]] = {}

    def check(self, loader: Any, *, validates: bool) -> None:
        """Refuse a scheduler that would never be stepped, or not on all ranks at once."""
        groups = [phase.name for phase in self._engine.phases] + ["val"] * validates
        for name, key in self.monitors.items():
            if key is None or not any(key.startswith(f"{group}/") for group in groups):
                raise GradtightError(
                    f"Updater {name!r} has a plateau scheduler, and monitor={key!r} names nothing that "
                    "is logged regularly. Give 'val/NAME' with validate and validate_every, or 'PHASE/NAME'."
                )
        if names := list(self._of("epoch")):
            lengths = world().all_gather(length_of(loader))
            if len(lengths) > 1 and (None in lengths or len(set(lengths)) > 1):
                raise GradtightError(
                    f"Updater {names[0]!r} steps its scheduler by epoch, but the ranks' epochs may end at "
                    f"different steps (their lengths are {lengths}). Use scheduler_interval='batch'."
                )

    def check_taken_over(self) -> None:
        """Refuse a scheduler that would take a loaded optimizer's rate back to the start of its schedule."""
        for name, updater in self._engine.updaters.items():
            scheduler = updater.scheduler
            goes_by_last_rate = isinstance(scheduler, ExponentialLR) or updater.scheduler_interval == "plateau"
            if goes_by_last_rate or not isinstance(scheduler, LRScheduler) or scheduler.last_epoch > 0:
                continue
            if scheduler.get_last_lr() != [group["lr"] for group in updater.optimizer.param_groups]:
                raise GradtightError(
                    f"The optimizer of {name!r} has been loaded, but its scheduler is still at its start. Load the "
                    "scheduler's state too, or make it after loading the optimizer, with last_epoch."
                )

    def end_epoch(self) -> None:
        for updater in self._of("epoch").values():
            updater.step_scheduler()

    def observe(self, values: Row) -> None:
        for name, value in self.watching(values).items():
            self._engine.updaters[name].step_scheduler(value)
            self.observed.setdefault(name, []).append(value)

    def watching(self, values: Row) -> dict[str, float]:
        """Each plateau scheduler's value among these. If only others of its phase are there, it is misspelt."""
        for key in filter(None, self.monitors.values()):
            siblings = [name for name in values if name.startswith(f"{key.partition('/')[0]}/")]
            if siblings and key not in siblings:
                raise GradtightError(f"monitor={key!r} is not logged. There are: {', '.join(siblings)}.")
        return {name: values[key] for name, key in self.monitors.items() if key and key in values}

    def state_dict(self) -> dict[str, list[float]]:
        return self.observed

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self.observed = state

    def learning_rates(self) -> Row:
        return {
            f"{name}/lr/{index}" if index else f"{name}/lr": float(group["lr"])
            for name, updater in self._engine.updaters.items()
            for index, group in enumerate(updater.optimizer.param_groups)
            if group.get("lr") is not None
        }

    def _of(self, interval: str) -> dict[str, Updater]:
        return {
            name: updater
            for name, updater in self._engine.updaters.items()
            if updater.scheduler is not None and updater.scheduler_interval == interval
        }
