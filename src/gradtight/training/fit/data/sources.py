"""What a loader is made of, as far as its order and its randomness go."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from gradtight.training.fit.checkpoints.encoding import is_stateful
from gradtight.training.rng import GENERATOR_TYPES

_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "transform")
_LISTS_OF_PARTS = ("datasets", "transforms")


def parts_of(source: object, name: str = "loader") -> dict[str, Any]:
    """A loader or dataset with its inner loaders, samplers, datasets and transforms, each once, by path."""
    found: dict[int, tuple[str, object]] = {}
    pending = [(name, source)]
    for path, part in pending:
        if id(part) not in found:
            found[id(part)] = path, part
            pending.extend(_inner_parts(path, part))
    return dict(found.values())


def generators_of(parts: dict[str, Any]) -> dict[str, Any]:
    return {
        f"{path}.{name}": value
        for path, part in parts.items()
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, GENERATOR_TYPES)
    }


def length_of(loader: Any) -> int | None:
    """Batches in an epoch, if known. An iterable dataset's length is only an estimate."""
    if isinstance(getattr(loader, "dataset", None), IterableDataset):
        return None
    try:
        return len(loader)
    except TypeError:
        return None


def draws_only_for_the_batch(loader: Any) -> bool:
    """Whether the random numbers drawn while a batch is fetched can affect no later batch."""
    if getattr(type(loader), "__iter__", None) is not DataLoader.__iter__:
        return False
    if isinstance(loader.dataset, IterableDataset):
        return bool(loader.num_workers)
    samplers = [part for path, part in parts_of(loader).items() if path.endswith("sampler") and part is not None]
    return all(type(sampler).__module__.startswith("torch.") for sampler in samplers)


def has_state(part: object) -> bool:
    # Accelerate's loaders always have the two methods, which work only if this flag is set.
    return is_stateful(part) and getattr(part, "use_stateful_dataloader", True)


def _inner_parts(path: str, part: object) -> Iterator[tuple[str, object]]:
    for name, value in getattr(part, "__dict__", {}).items():
        if name in _LISTS_OF_PARTS and isinstance(value, list | tuple):
            yield from ((f"{path}.{name}.{index}", item) for index, item in enumerate(value))
        elif name in _PARTS or name in _LISTS_OF_PARTS or isinstance(value, DataLoader):
            yield f"{path}.{name}", value
