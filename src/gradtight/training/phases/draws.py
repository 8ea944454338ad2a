"""Noting the random state before every forward, quickly, in case it must be replayed."""

import ctypes
from typing import Any

import numpy as np
import torch

from gradtight.training.generators import Generators, get_state

_MT19937_BYTES = 624 * 4 + 4  # its key and its position


class Draws:
    """NumPy takes as long to report its global state as a small layer takes to run, and most loops never move it."""

    def __init__(self) -> None:
        self._numpy: tuple[bytes | None, Any] = None, None

    def note(self, generators: Generators) -> dict[str, Any]:
        """What `set_states` takes."""
        return {name: self._state_of(generator) for name, generator in generators.items()}

    def _state_of(self, generator: Any) -> Any:
        if isinstance(generator, torch.Generator):
            return generator.get_state()
        if generator is not np.random or not isinstance(bits := np.random.get_bit_generator(), np.random.MT19937):
            return get_state(generator)
        raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
        if raw == self._numpy[0]:
            return self._numpy[1]
        state = get_state(generator)
        self._numpy = None if state["has_gauss"] else raw, state  # a spare normal is drawn without moving the bits
        return state
