"""The ranks that train one network together, and how they agree on what to do next."""

from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

Message = TypeVar("Message")

_channels: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


class Team:
    """A process on its own."""

    size = 1

    def exchange(self, message: Message) -> list[Message]:
        """Every rank's message, in the order of the ranks. All of them must call it."""
        return [message]


class Ranks(Team):
    """Several processes. They talk over gloo, so that agreeing never waits for an accelerator."""

    def __init__(self, ranks: list[int]) -> None:
        self.ranks = sorted(ranks)
        self.size = len(ranks)
        self._channel = self.group("gloo")

    def exchange(self, message: Message) -> list[Message]:
        messages = [message] * self.size
        dist.all_gather_object(messages, message, group=self._channel)
        return messages

    def group(self, backend: str | None = None) -> Any:
        """A process group of these ranks; by default one for tensors on the accelerator."""
        world = dist.group.WORLD
        if self.size == dist.get_world_size() and (backend is None or backend in dist.get_backend_config()):
            return world
        groups = _channels.setdefault(world, {})
        key: Any = (*self.ranks, backend)
        if key not in groups:
            groups[key] = dist.new_group(self.ranks, backend=backend, use_local_synchronization=True)
        return groups[key]
