"""Follow the global random generators, and the epoch that a distributed sampler shuffles by."""

import random
import sys
import zlib
from array import array
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from gradtight.diff.format.steps import RandomState
from gradtight.probe.hooks import Hooks

# Two states that differ seldom share 24 bits, and each step stores some of these.
HASH_MASK = (1 << 24) - 1


class RandomWatch:
    """Leaves out a generator until it is seeded or drawn from: Python's starts anywhere, and is often idle."""

    def __init__(self, hooks: Hooks) -> None:
        self._idle = hooks.run(_hashes) or {}
        self._before: dict[str, int] | None = None
        self._epoch: int | None = None
        hooks.around(DistributedSampler, "__init__", self._sampler_made)
        hooks.around(DistributedSampler, "set_epoch", self._epoch_set)

    def begin(self) -> None:
        """A step begins with its first forward that has autograd on, after the batch and any validation."""
        if self._before is None:
            self._before = self._states()

    def take(self) -> RandomState:
        before, after, self._before = self._before, self._states(), None
        return RandomState(after if before is None else before, after, self._epoch)

    def _states(self) -> dict[str, int]:
        states = _hashes()
        # A library that was loaded late has a generator that is first seen now.
        if "numpy" in states:
            self._idle.setdefault("numpy", states["numpy"])
        self._idle = {name: state if state == states.get(name) else -1 for name, state in self._idle.items()}
        return {name: state for name, state in states.items() if state != self._idle.get(name)}

    def _sampler_made(self, *_: Any, **__: Any) -> None:
        self._epoch = self._epoch or 0

    def _epoch_set(self, _: DistributedSampler[Any], epoch: int) -> None:
        self._epoch = int(epoch)


def _hashes() -> dict[str, int]:
    """None of these states is on a device, so nothing waits for one."""
    states = {"torch": _bytes(torch.get_rng_state()), "python": array("L", random.getstate()[1]).tobytes()}
    if torch.cuda.is_initialized():
        states["cuda"] = _bytes(torch.cuda.get_rng_state())
    if numpy_random := sys.modules.get("numpy.random"):
        parts = numpy_random.get_state(legacy=False)["state"].values()
        states["numpy"] = b"".join(part.tobytes() if hasattr(part, "tobytes") else b"%d" % part for part in parts)
    return {name: zlib.crc32(state) & HASH_MASK for name, state in states.items()}


def _bytes(state: torch.Tensor) -> bytes:
    """Through NumPy where it is installed, which is a hundred times as fast."""
    return state.numpy().tobytes() if "numpy" in sys.modules else bytes(state.tolist())
