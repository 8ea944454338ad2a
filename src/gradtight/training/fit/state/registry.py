"""The one list of what a checkpoint holds. Saving and resuming are each a loop over it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradtight.training.fit.checkpoints.decoding import Saved


class Entry(NamedTuple):
    """`load` gets its part still encoded, as the live objects give it types and sharding."""

    state_dict: Callable[[], Any]
    load: Callable[[Saved], object]


def entry_of(stateful: Any) -> Entry:
    """For what has `state_dict` and `load_state_dict`, with plain data in them."""
    return Entry(stateful.state_dict, lambda saved: stateful.load_state_dict(saved.decode()))


class Registry(dict[str, Entry]):
    """By their keys in a rank's file, in the order of loading."""

    def state_dict(self) -> dict[str, Any]:
        return {key: entry.state_dict() for key, entry in self.items()}

    def load(self, sources: Mapping[str, Saved]) -> None:
        """Each key from the saved rank that `sources` gives for it. Older checkpoints lack some keys."""
        for key, entry in self.items():
            if key in sources and key in sources[key]:
                entry.load(sources[key][key])
