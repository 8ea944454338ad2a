"""Refusing wrong options of an Updater, a Phase, an Engine or its fit."""

import math
from numbers import Integral
from typing import Any, get_args

from torch.optim.lr_scheduler import ReduceLROnPlateau

from gradtight.errors import GradtightError


def check_choice(owner: str, option: str, value: object, choices: Any) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise GradtightError(f"{owner}: {option} is {value!r}. Choose from {', '.join(map(repr, get_args(choices)))}.")


def check_count(owner: str, option: str, value: object, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise GradtightError(f"{owner}: {option} is {value!r}. Give a whole number, {least} or more.")


def check_limit(owner: str, option: str, value: float | None) -> None:
    if value is not None and not value > 0:
        raise GradtightError(f"{owner}: {option} is {value!r}. Give a positive number, or None not to clip.")


def check_scheduler(owner: str, scheduler: Any, interval: str, optimizer: Any) -> None:
    scheduler = getattr(scheduler, "scheduler", scheduler)  # Accelerate wraps it
    driven = getattr(scheduler, "optimizer", optimizer)
    if driven.param_groups[0] is not optimizer.param_groups[0]:
        raise GradtightError(f"{owner}: its scheduler drives another optimizer. Make the scheduler from this one.")
    if isinstance(scheduler, ReduceLROnPlateau) and interval != "plateau":
        raise GradtightError(f'{owner}: ReduceLROnPlateau needs a metric. Pass scheduler_interval="plateau".')


def checked_weight(owner: str, weight: Any) -> float:
    if not 0 <= (value := float(weight)) < math.inf:
        raise GradtightError(
            f"{owner}: weight is {value}. It is a share in a mean, so give a number that is 0 or more."
        )
    return value
