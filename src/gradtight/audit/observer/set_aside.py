"""Gradients that the program takes out of `.grad` and puts back, as an Updater does with any that is not its own."""

import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from gradtight._torch.tensors import version_of
from gradtight.audit.events import PutBack
from gradtight.audit.observer.registry import Leaf, params_of
from gradtight.probe.sites import Site, call_site


class _Taken(NamedTuple):
    gradient: weakref.ref[Tensor]
    version: int
    backward: Site
    steps: int
    """Of the parameter's optimizers, when it was taken."""


class SetAside:
    """It knows a gradient again by the tensor itself, which it does not keep alive."""

    def __init__(self) -> None:
        self._taken: dict[int, _Taken] = {}
        self._latest: dict[Leaf, weakref.ref[Tensor]] = {}
        self._returned: dict[tuple[Site, Site], dict[Leaf, int]] = defaultdict(dict)

    def replaced(self, leaf: Leaf, old: Tensor | None, new: Tensor | None) -> None:
        """The program has assigned `new` to a `.grad` that held `old`."""
        backward, leaf.writer = leaf.writer, None
        if old is not None and leaf.fetches:
            key = id(old)
            self._latest[leaf] = reference = weakref.ref(old, lambda _: self._taken.pop(key, None))
            # Setting it aside takes one fetch. After more, the program may have had what it wanted of it.
            if backward and leaf.fetches == 1:
                self._taken[key] = _Taken(reference, version_of(old), backward, _steps(leaf))
        taken = self._taken.get(id(new))
        if taken and new is not None and _steps(leaf) > taken.steps:
            del self._taken[id(new)]
            if version_of(new) == taken.version:
                self._returned[taken.backward, call_site()][leaf] = id(new)

    def let_go(self, gradient: Tensor) -> None:
        """`Module.to` takes a gradient out to swap its contents, which torch refuses under a weak reference."""
        self._taken.pop(id(gradient), None)
        self._latest = {leaf: known for leaf, known in self._latest.items() if known() is not gradient}

    def kept(self) -> list[Leaf]:
        """Those whose gradient has been taken out since the last call, and is still alive."""
        latest, self._latest = self._latest, {}
        return [leaf for leaf, gradient in latest.items() if gradient() is not None]

    def put_back(self) -> Iterator[PutBack]:
        """What has come back since the last call. The leaves' states must be up to date."""
        while self._returned:
            (backward, site), leaves = self._returned.popitem()
            held = [leaf for leaf, key in leaves.items() if leaf.state and leaf.state[0] == key]
            yield PutBack(params_of(leaves), backward, site, params_of(held))


def _steps(leaf: Leaf) -> int:
    return sum(opt.steps for opt in leaf.param.owners)
