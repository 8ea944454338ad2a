"""What a loader is made of, as far as its order and its randomness go."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset

from gradtight.training.generators import GENERATOR_TYPES

_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "transform")
_LISTS_OF_PARTS = ("datasets", "transforms")


def parts_of(source: object, name: str = "loader") -> dict[str, Any]:
    """A loader or dataset with its samplers, datasets and transforms, each once, by path."""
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


def _inner_parts(path: str, part: object) -> Iterator[tuple[str, object]]:
    attributes = getattr(part, "__dict__", {})
    for name in (*_PARTS, *_LISTS_OF_PARTS):
        value = attributes.get(name)
        if name in _LISTS_OF_PARTS and isinstance(value, list | tuple):
            yield from ((f"{path}.{name}.{index}", item) for index, item in enumerate(value))
        elif value is not None:
            yield f"{path}.{name}", value
