"""The list of rules. Each is the folder of its name, with `_` for `-`:

- `__init__.py` has its subclass of `Rule`, and must not import torch, as the launcher loads it too;
- `probe.py` (or several `*_probe.py`), if it observes something of its own, has its subclass of `Probe`;
- `README.md` is its page.
"""

from importlib import import_module
from pkgutil import iter_modules
from types import ModuleType
from typing import TypeVar

T = TypeVar("T")

# Findings of one severity are reported in this order.
NAMES = (
    "leak",
    "stale-grad",
    "lost-grad",
    "never-stepped",
    "unreached",
    "dead-term",
    "unowned",
    "loss-scale",
    "clip",
    "non-finite",
    "stale-graph",
    "stale-cast",
    "recompute",
    "broadcast",
    "double-activation",
    "dropped-loss",
    "eval-mode",
    "stale-copy",
    "scheduler",
    "zero-lr",
    "lost-update",
    "zero-gradient",
    "double-step",
    "lost-state",
    "wasted-grad",
    "rank-drift",
    "same-data",
)


def folder_of(rule: str) -> str:
    return rule.replace("-", "_")


def rule_classes(base: type[T]) -> dict[str, type[T]]:
    """By name. The caller names the base class, so that reading this list loads nothing."""
    classes = {}
    for rule in NAMES:
        (classes[rule],) = _subclasses(base, _package(rule))
    return classes


def probe_classes(base: type[T]) -> list[type[T]]:
    """These import torch."""
    classes = []
    for package in map(_package, NAMES):
        for module in iter_modules(package.__path__, f"{package.__name__}."):
            if module.name.endswith("probe"):
                classes += _subclasses(base, import_module(module.name))
    return classes


def _package(rule: str) -> ModuleType:
    return import_module(f"{__name__}.{folder_of(rule)}")


def _subclasses(base: type[T], module: ModuleType) -> list[type[T]]:
    return [kind for kind in base.__subclasses__() if kind.__module__ == module.__name__]
