"""What happens to each `.grad`: a backward writes it, or the program reads, clears or replaces it."""

import math
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from gradtight._torch.compiler import uncompiled
from gradtight.audit.events import Assign, Clear, Clip, Event, Param, Params, Read, Rescale
from gradtight.audit.observer.gradient_reads import Peek, peek
from gradtight.audit.observer.registry import Registry, Slot, params_of
from gradtight.audit.observer.set_aside import Aside
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site, call_site
from gradtight.probe.values import extremes

_GRAD: Any = Tensor.grad
gradient_of: Callable[[Any], Any] = _GRAD.__get__


def _gradient(slot: Slot) -> Tensor | None:
    tensor = slot.tensor()
    return None if tensor is None else gradient_of(tensor)


def _states(slots: list[Slot]) -> list[tuple[int, int] | None]:
    # Private: the version counter, which every in-place operation on a tensor or its views raises.
    # This runs for every parameter at every backward, hence one expression and no calls of our own.
    return [
        None
        if (tensor := slot.tensor()) is None or (gradient := gradient_of(tensor)) is None
        else (id(gradient), (getattr(gradient, "_local_tensor", gradient) if slot.opaque else gradient)._version)
        for slot in slots
    ]


class Gradients:
    """Values are looked at only where the program's own code has fetched a `.grad`, or in a close look."""

    def __init__(self, hooks: Hooks, registry: Registry, emit: Callable[[Event], object]) -> None:
        self.busy = False
        """Set while torch itself steps, clears, clips or unscales: its accesses are not the program's."""
        self.close = False
        self._registry = registry
        self._emit = emit
        self._touched: dict[Slot, None] = {}
        self._aside = Aside()
        self._clamped: dict[Slot, Site] = {}
        self._site: Site | None = None
        registry.on_new = self._adopt
        self._patch = hooks.replace(nn.Parameter, "grad", self._attribute(hooks))

    def settle(self, slots: list[Slot], thorough: bool) -> None:
        """Report what the program has done to these gradients, and to any that it has fetched."""
        suspects = self._touched
        for slot in slots:
            if slot.mark is not None or slot.opaque:
                suspects[slot] = None
        if thorough or self.close:
            suspects.update({s: None for s, state in zip(slots, _states(slots), strict=True) if s.state != state})
        if suspects:
            self._report(list(suspects))

    def written(self, slots: list[Slot], backward: Site) -> list[Slot]:
        """Those that the running backward has written so far."""
        found = []
        for slot, state in zip(slots, _states(slots), strict=True):
            if slot.state != state or slot in self._touched:
                slot.state, slot.assigned = state, False
                slot.writer, slot.fetches = backward, 0
                found.append(slot)
        self._mark(found)
        return found

    def accept(self, slots: list[Slot]) -> None:
        """Take these gradients as they are now: whatever changed them has been reported."""
        for slot, state in zip(slots, _states(slots), strict=True):
            slot.state = state
        self._mark(slots)

    def let_go(self, tensor: Tensor) -> None:
        self._aside.let_go(tensor)

    def pause(self) -> None:
        self._patch.switch(on=False)

    def restart(self) -> None:
        """After a doze, whatever is in `.grad` counts as put there by hand, which no rule judges."""
        slots = list(self._registry.slots.values())
        self._patch.switch(on=True)
        self._touched.clear()
        self._aside = Aside()
        for slot in slots:
            slot.writer = None
        self.accept(slots)
        if held := [slot for slot in slots if slot.state]:
            self._emit(Assign(params_of(held), computed=False))

    def _mark(self, slots: list[Slot]) -> None:
        for slot in slots:
            gradient = _gradient(slot) if (self.close or slot.opaque) and slot.state else None
            slot.mark = None if gradient is None else extremes(gradient)

    def after_backward(self, slots: list[Slot]) -> None:
        """Hooks run inside a backward, and may have read or dropped what it wrote."""
        if read := [slot for slot in slots if slot.read or slot.always_read]:
            self._emit(Read(params_of(read), by_hook=True))
        if dropped := [slot for slot in slots if slot.state is None]:
            self._emit(Clear(params_of(dropped)))
        for slot in slots if self._touched else ():
            self._clamped.pop(slot, None)
            slot.read = False
            self._touched.pop(slot, None)

    def report_empty(self, slots: list[Slot]) -> None:
        """Report those that code which counted as torch's own has cleared."""
        if empty := params_of(s for s in slots if (g := _gradient(s)) is None or extremes(g) == (0, 0)):
            self._emit(Clear(empty))

    def _adopt(self, slot: Slot) -> None:
        self.accept([slot])

    def _attribute(self, hooks: Hooks) -> property:
        inner: Any = nn.Parameter.grad  # another audit's, where one runs inside the other
        fetch, store = inner.__get__, inner.__set__

        @uncompiled
        def get(parameter: nn.Parameter) -> Any:
            gradient = fetch(parameter)
            if not (gradient is None or self.busy or is_dynamo_compiling()):
                hooks.run(self._fetched, parameter, gradient, sys._getframe(1))
            return gradient

        @uncompiled
        def put(parameter: nn.Parameter, gradient: Tensor | None) -> None:
            if self.busy or is_dynamo_compiling():
                store(parameter, gradient)
                return
            old = hooks.run(gradient_of, parameter)
            store(parameter, gradient)
            hooks.run(self._assigned, parameter, old)

        return property(get, put, lambda parameter: put(parameter, None))

    def _fetched(self, parameter: nn.Parameter, gradient: Tensor, frame: FrameType) -> None:
        if (slot := self._registry.find(parameter)) and (intent := peek(frame)) is not Peek.TEST:
            if slot not in self._touched and slot.mark is None:
                slot.mark = extremes(gradient)
            slot.read |= intent is Peek.READ
            slot.fetches += intent is Peek.READ
            if intent is Peek.CLAMP:
                self._clamped[slot] = call_site()
            self._touch(slot, clearing=intent is Peek.WIPE)

    def _assigned(self, parameter: nn.Parameter, old: Tensor | None) -> None:
        if slot := self._registry.find(parameter):
            self._aside.replaced(slot, old, gradient_of(parameter))
            slot.assigned = True
            self._touch(slot, clearing=gradient_of(parameter) is None)

    def _touch(self, slot: Slot, clearing: bool) -> None:
        self._touched[slot] = None
        if clearing and self._site is None:
            self._site = call_site()

    def _report(self, slots: list[Slot]) -> None:
        if self._clamped:
            self._report_clamps()
        read = params_of(slot for slot in slots if slot.read)
        factors = {slot.param: self._change(slot) for slot in slots}
        site, self._site = self._site, None
        self._touched.clear()
        # Of a rewritten set, a scalar's gradient or an unchanged one only looks rescaled.
        rewritten = any(factor is None or factor < 0 for factor in factors.values())
        cleared = _where(factors, lambda factor: factor == 0)
        changed = _where(factors, lambda factor: factor not in (0, 1))
        kept = self._aside.kept()
        if read:
            self._emit(Read(read, kept=read <= params_of(kept)))
        if gone := cleared | changed if rewritten else cleared:
            self._emit(Clear(gone, site))
        if changed and rewritten:
            assigned = (_gradient(slot) for slot in slots if slot.param in changed)
            self._emit(Assign(changed, computed=any(g is not None and extremes(g) != (0, 0) for g in assigned)))
        elif changed:
            self._emit(Rescale(changed, min(factors[param] or 1 for param in changed)))
        for event in self._aside.put_back():
            self._emit(event)

    def _report_clamps(self) -> None:
        """A clamped gradient is still the backward's, whatever that has done to its extremes."""
        clamped, self._clamped = self._clamped, {}
        self._emit(Clip(params_of(clamped), next(iter(clamped.values())), by_norm=False, limit_unknown=True))
        for slot in clamped:
            gradient = None if slot.read or slot.assigned else _gradient(slot)
            if gradient is not None and (now := extremes(gradient)) != (0, 0):
                slot.mark = now

    def _change(self, slot: Slot) -> float | None:
        """By what factor the gradient has changed; None if it is a new one."""
        before, had, assigned, read = slot.mark, slot.state, slot.assigned, slot.read
        gradient = _gradient(slot)
        now = None if gradient is None else extremes(gradient)
        slot.state, slot.read, slot.assigned = _states([slot])[0], False, False
        slot.mark = now if self.close or slot.opaque else None
        if now is None:
            return 1.0 if had is None else 0.0
        if had is None or (assigned and not read):
            return None
        if now == (0, 0) and (assigned or self._site or before != now):
            return None if assigned else 0.0
        factor = None if before is None else _ratio(before, now)
        if factor != 1 and not (read or assigned or slot.opaque):
            # Changed through an alias that the program keeps, and through which it may read as well.
            slot.opaque = slot.always_read = True
            slot.mark = now
        return factor


def _where(factors: dict[Param, float | None], test: Callable[[float | None], bool]) -> Params:
    return frozenset(param for param, factor in factors.items() if test(factor))


def _ratio(before: tuple[float, float], after: tuple[float, float]) -> float | None:
    if repr(before) == repr(after):  # NaN included
        return 1.0
    size = max(map(abs, before))
    if not 0 < size < math.inf:
        return None
    factor = max(map(abs, after)) / size
    same_shape = all(math.isclose(b * factor, a, rel_tol=1e-2) for b, a in zip(before, after, strict=True))
    return factor if same_shape else None
