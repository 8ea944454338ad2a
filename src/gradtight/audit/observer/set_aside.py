"""Gradients that the program takes out of `.grad` and puts back, as an Updater does with any that is not its own."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradtight.audit.events import PutBack
from gradtight.audit.observer.registry import Slot, params_of
from gradtight.probe.sites import Site, call_site


class _Taken(NamedTuple):
    gradient: weakref.ref[Tensor]
    version: int
    backward: Site
    steps: int
    """Of the parameter's optimizers, when it was taken."""


class Aside:
    """It knows a gradient again by the tensor itself, which it does not keep alive."""

    def __init__(self) -> None:
        self._taken: dict[int, _Taken] = {}
        self._latest: dict[Slot, weakref.ref[Tensor]] = {}
        self._returned: dict[tuple[Site, Site], dict[Slot, int]] = defaultdict(dict)

    def replaced(self, slot: Slot, old: Tensor | None, new: Tensor | None) -> None:
        """The program has assigned `new` to a `.grad` that held `old`."""
        backward, slot.writer = slot.writer, None
        if old is not None and slot.fetches:
            key = id(old)
            self._latest[slot] = reference = weakref.ref(old, lambda _: self._taken.pop(key, None))
            # Setting it aside takes one fetch. After more, the program may have had what it wanted of it.
            if backward and slot.fetches == 1:
                # Private: the version counter, which every in-place operation raises.
                self._taken[key] = _Taken(reference, old._version, backward, _steps(slot))
        taken = self._taken.get(id(new))
        if taken and new is not None and _steps(slot) > taken.steps:
            del self._taken[id(new)]
            if new._version == taken.version:
                self._returned[taken.backward, call_site()][slot] = id(new)

    def let_go(self, gradient: Tensor) -> None:
        """`Module.to` takes a gradient out to swap its contents, which torch refuses under a weak reference."""
        self._taken.pop(id(gradient), None)
        self._latest = {slot: known for slot, known in self._latest.items() if known() is not gradient}

    def kept(self) -> list[Slot]:
        """Those whose gradient has been taken out since the last call, and is still alive."""
        latest, self._latest = self._latest, {}
        return [slot for slot, gradient in latest.items() if gradient() is not None]

    def put_back(self) -> Iterator[PutBack]:
        """What has come back since the last call. The slots' states must be up to date."""
        while self._returned:
            (backward, site), slots = self._returned.popitem()
            held = [slot for slot, key in slots.items() if slot.state and slot.state[0] == key]
            yield PutBack(params_of(slots), backward, site, params_of(held))


def _steps(slot: Slot) -> int:
    return sum(opt.steps for opt in slot.param.owners)
