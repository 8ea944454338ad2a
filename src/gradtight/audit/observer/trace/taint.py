"""Which values were computed from parameters that their gradient no longer reaches."""

import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from gradtight._torch.nodes import Node, input_nodes, is_leaf, is_scalar
from gradtight.audit.events import StopGradient
from gradtight.audit.observer.trace.numbers import Numbers
from gradtight.probe.values import address

_MOST_CUTS = 12
_MOST_SOURCES = 32


class Behind(NamedTuple):
    """What lies behind a cut: parameters, and the ages of the nodes just before it."""

    mask: int
    sources: frozenset[int] = frozenset()


Flow = dict[StopGradient, Behind]


def merged(flows: Iterable[Flow]) -> Flow:
    distinct = list({id(flow): flow for flow in flows if flow}.values())
    if len(distinct) == 1:
        return distinct[0]
    total: Flow = {}
    for flow in distinct:
        for cut, behind in flow.items():
            if (known := total.get(cut)) is not None:
                sources = known.sources if len(known.sources) > _MOST_SOURCES else known.sources | behind.sources
                total[cut] = Behind(known.mask | behind.mask, sources)
            elif len(total) < _MOST_CUTS:
                total[cut] = behind
    return total


def sources_of(node: Node | None) -> frozenset[int]:
    """A node, its inputs, and the scalars that it was made of: a straight-through term adds one back."""
    found: list[Node] = [] if node is None else [node, *input_nodes(node)]
    for known in found:
        if len(found) < _MOST_SOURCES and is_scalar(known):
            found += [child for child in input_nodes(known) if is_scalar(child) and child not in found]
    return frozenset(known._sequence_nr() for known in found if not is_leaf(known))


class Flows:
    """The flow of each tensor, held weakly and apart from it, so that nothing is pickled with a tensor."""

    def __init__(self) -> None:
        self._flows: dict[int, tuple[weakref.ref[Tensor], Flow]] = {}
        self._numbers = Numbers[Flow]()
        self._arrays: Flow = {}
        self.lent: set[int] = set()
        """Addresses of plain data that NumPy was given, which cannot be resized either."""

    def of(self, tensor: object) -> Flow:
        entry = self._flows.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else {}

    def put(self, tensor: Tensor, flow: Flow) -> None:
        key = id(tensor)
        if flow:
            self._flows[key] = weakref.ref(tensor, lambda _: self._flows.pop(key, None)), flow
        else:
            self._flows.pop(key, None)

    def left_torch(self, value: object, cut: StopGradient, flow: Flow) -> None:
        """A number or an array cannot be marked. It is known again by how it moves, or by its type."""
        if isinstance(value, float):
            # All that one line has let out so far, as in `sum(w.norm().item() for w in weights)`.
            total, earlier = self._numbers.known.get(cut, (0.0, {}))
            self._numbers.left(cut, total + value, merged([earlier, flow]))
            self._numbers.left(self._numbers.key(cut), value, flow)
        elif type(value).__module__ == "numpy":
            self._arrays = flow

    def of_array(self, tensor: Tensor) -> Flow:
        """`from_numpy` passes no function mode, but its result's storage is borrowed, and so cannot be resized."""
        borrowed = self._arrays and not tensor.requires_grad and address(tensor) and tensor.is_floating_point()
        if not borrowed or tensor.untyped_storage().resizable() or address(tensor) in self.lent:
            return {}
        return self._arrays

    def of_number(self, number: Any) -> Flow:
        """The flow of a number that was computed from one which left torch, or from a sum of those."""
        from_numpy = type(number).__module__ == "numpy" and hasattr(number, "dtype") and number.dtype.kind == "f"
        if from_numpy and number.size != 1:
            return self._arrays
        if not (from_numpy or isinstance(number, float)) or not (self._numbers.known or self._arrays):
            return {}
        if flow := self._numbers.carried_by(number.item() if from_numpy else number):
            return flow
        return self._arrays if from_numpy else {}

    def forget_numbers(self) -> None:
        self._numbers.end_pass()
        self.lent.clear()
        self._arrays = {}

    def expire(self, mask: int) -> None:
        """After a step, a value from the old weights is a constant by right, as PPO's old policy is."""
        self._arrays = {}
        for flow in {id(flow): flow for _, flow in list(self._flows.values())}.values():
            for cut, behind in list(flow.items()):
                if behind.mask & mask:
                    flow[cut] = behind._replace(mask=behind.mask & ~mask)
                    if not flow[cut].mask:
                        del flow[cut]

    def clear(self) -> None:
        self._flows.clear()
        self.forget_numbers()
