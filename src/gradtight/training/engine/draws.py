"""Noting the random state before every forward, quickly, in case it must be replayed."""

import ctypes
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from gradtight.training.rng import Generators, get_state

_MT19937_BYTES = 624 * 4 + 4  # its key and its position


class Draws:
    def __init__(self, generators: Generators) -> None:
        self.generators = generators
        self._readers = {name: _reader_of(generator) for name, generator in generators.items()}

    def note(self) -> dict[str, Any]:
        """What `set_states` takes."""
        return {name: read() for name, read in self._readers.items()}


def _reader_of(generator: Any) -> Callable[[], Any]:
    if isinstance(generator, torch.Generator):
        return generator.get_state
    if generator is random:
        return random.getstate
    return _GlobalNumpy() if generator is np.random else partial(get_state, generator)


class _GlobalNumpy:
    """NumPy takes as long to report its global state as a small layer takes to run, and most loops never move it."""

    def __init__(self) -> None:
        self._bits: object = None
        self._live = memoryview(b"")
        self._seen: bytes | None = None
        self._state: Any = None

    def __call__(self) -> Any:
        bits = np.random.get_bit_generator()  # type: ignore[attr-defined]
        if bits is not self._bits:
            if not isinstance(bits, np.random.MT19937):
                return get_state(np.random)
            self._bits = bits
            self._live = memoryview((ctypes.c_char * _MT19937_BYTES).from_address(bits.ctypes.state_address))
        if (raw := self._live.tobytes()) != self._seen:
            self._state = get_state(np.random)
            self._seen = None if self._state["has_gauss"] else raw  # a spare normal is drawn without moving the bits
        return self._state
