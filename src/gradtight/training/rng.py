"""The states of torch's, NumPy's and Python's random generators, as plain data."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from typing import Any

import numpy as np
import torch

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

# By name. Beside GENERATOR_TYPES, the modules `random` and `numpy.random` and a device stand for theirs.
Generators = Mapping[str, Any]


def global_generators(device: torch.device | None = None) -> dict[str, Any]:
    generators = {"torch": torch.default_generator, "numpy": np.random, "python": random}
    return generators if device is None or device.type == "cpu" else {**generators, device.type: device}


def generators_of(state: Mapping[str, Any], device: torch.device) -> dict[str, Any]:
    """The global generators, and those in an Engine's `state`."""
    named = {f"state.{name}": each for name, each in state.items() if isinstance(each, GENERATOR_TYPES)}
    return global_generators(device) | named


def get_state(generator: Any) -> Any:
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.device):
        return torch.get_device_module(generator).get_rng_state(generator).numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.get_state().numpy().tobytes()


def set_state(generator: Any, state: Any) -> None:
    if isinstance(state, bytes):
        state = torch.frombuffer(bytearray(state), dtype=torch.uint8)
    if isinstance(generator, torch.device):
        torch.get_device_module(generator).set_rng_state(state, generator)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    else:
        generator.set_state(state)


def same_state(one: Any, other: Any) -> bool:
    if isinstance(one, dict):
        return all(same_state(value, other[key]) for key, value in one.items())
    return bool(np.array_equal(one, other) if isinstance(one, np.ndarray) else one == other)


def get_states(generators: Generators) -> dict[str, Any]:
    return {name: get_state(generator) for name, generator in generators.items()}


def set_states(generators: Generators, states: Mapping[str, Any]) -> None:
    for name in generators.keys() & states.keys():
        set_state(generators[name], states[name])


@contextmanager
def preserved(generators: Generators) -> Iterator[None]:
    """Undo whatever the block draws."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)


def branch(generators: Generators, salt: int) -> None:
    """Move each generator to a new stream. Those that were equal, as on two ranks, stay equal."""
    for name, state in get_states(generators).items():
        generator = generators[name]
        seed = int.from_bytes(sha256(f"{salt} {state}".encode()).digest()[:4])
        if isinstance(generator, torch.device):
            set_state(generator, get_state(torch.Generator(generator).manual_seed(seed)))
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(seed)
        elif isinstance(generator, np.random.Generator):
            set_state(generator, type(generator.bit_generator)(seed).state)
        else:
            generator.seed(seed)
