"""Changes of weights: by a step, by an edit between a forward and its backward, or by averaging."""

import math
import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from gradtight.audit.events import Edit, Event, Opt, Params
from gradtight.audit.observer.registry import Registry, Slot, params_of
from gradtight.audit.observer.trace.stale import Change, now
from gradtight.probe.sites import Site, call_site
from gradtight.probe.values import address, fingerprint

_MOST_CHANGES = 256


class Weights:
    def __init__(self, registry: Registry, emit: Callable[[Event], object]) -> None:
        self.changes: dict[Opt | Site, Change] = {}
        """The last change by each optimizer, and by each line that edits."""
        self._registry = registry
        self._emit = emit
        self._trained: dict[int, Slot] = {}
        self._unedited: dict[Slot, float] = {}

    def stepped(self, opt: Opt, slots: list[Slot], site: Site, closely: bool) -> None:
        known = self.changes.get(opt)
        if known is None or known.slots != slots:
            for slot in slots:
                slot.stepped = True
        self._changed(opt, slots, site)
        if closely:
            self._unedited.clear()
            self._trained.update((address(slot.tensor()), slot) for slot in slots)
        else:
            self._trained.clear()

    def editing(self, target: Any) -> Callable[[], None] | None:
        """Call it ahead of an in-place operation, and its result behind. torch misses edits through `.data`."""
        slot = self._trained.get(address(target) or -1) if isinstance(target, Tensor) else None
        if slot is None or slot.tensor() is None or address(slot.tensor()) != address(target):
            return None
        before = fingerprint(slot.tensor())
        return lambda: self._edited(slot, before)

    def moved(self) -> Params:
        """Those that have changed since the last call, though no optimizer has ever stepped them."""
        moved = []
        firsts: dict[tuple[float, tuple[int, ...]], list[Slot]] = {}
        for slot in self._registry.slots.values():
            tensor = slot.tensor()
            if not slot.stepped and tensor is not None and tensor.requires_grad:
                before, slot.weight = slot.weight, fingerprint(tensor)
                if before is None and slot.weight and tensor.ndim > 1:
                    firsts.setdefault((slot.weight, slot.param.shape), []).append(slot)
                elif before is not None and repr(before) != repr(slot.weight):
                    moved.append(slot)
        # Equal matrices did not come about by chance: one is a copy, as a target network is.
        for slot in (slot for twins in firsts.values() if len(twins) > 1 for slot in twins):
            slot.param.origin = "given"
        return params_of(moved)

    def _edited(self, slot: Slot, before: float) -> None:
        after = fingerprint(slot.tensor())
        if repr(after) == repr(before):
            return
        self._emit(Edit(params_of([slot])))
        original = self._unedited.setdefault(slot, before)
        if original != before and math.isclose(after, original, rel_tol=1e-6):  # put back as it was
            for change in self.changes.values():
                change.slots = [other for other in change.slots if change.by or other is not slot]
        else:
            site = call_site()
            known = self.changes.get(site)
            self._changed(site, [*(known.slots if known and known.age == now() else ()), slot], site)

    def _changed(self, key: Opt | Site, slots: list[Slot], site: Site) -> None:
        if len(self.changes) >= _MOST_CHANGES:
            self.changes.clear()
        by = key if isinstance(key, Opt) else None
        self.changes[key] = Change(slots, site, by, now(), threading.get_ident())
