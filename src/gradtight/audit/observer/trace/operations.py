"""What each operation of a traced forward means for the gradient: a use, a cut, a sum, an edit."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from gradtight._torch.nodes import Node
from gradtight.audit.events import Param, Params, StopGradient
from gradtight.audit.observer.probe import Observed, Operation, Probe
from gradtight.audit.observer.registry import HIDDEN, INPUT
from gradtight.audit.observer.trace.reach import reach
from gradtight.audit.observer.trace.taint import Behind, Flow, Flows, merged, sources_of
from gradtight.audit.observer.trace.terms import Operand
from gradtight.probe.backwards import scales_of
from gradtight.probe.nodes import OPERANDS, SITE, TAPPED
from gradtight.probe.sites import Site, call_site, frames
from gradtight.probe.values import address

SCALED = "scaled"
_ADDS = frozenset({"add", "add_", "__add__", "__radd__", "__iadd__", "stack"})
_SUBTRACTS = frozenset({"sub", "sub_", "__sub__", "__rsub__", "__isub__", "rsub", "subtract"})
_SCALINGS = frozenset({"mul", "mul_", "div", "div_", "true_divide", "__rdiv__", "normalize", "sign"})
_EXITS = frozenset({"item", "tolist", "__float__", "numpy", "__array__"})
_OF_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as", "autograd.grad"})
_GATHERS = frozenset({"all_gather", "all_gather_into_tensor", "all_gather_single"})
_CONTAINERS = (list, tuple, dict)
_SCALARS = frozenset({int, float, bool, str, type(None)})
# A penalty's unscaling is often merged with a weight or a batch size. A factor within this much of the scale counts.
_MERGED_WITH_SCALE = 100
_ENTRIES = frozenset({"tensor", "as_tensor", "new_tensor"})


def tensors_in(values: Any, depth: int = 3) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    if not (depth and isinstance(values, _CONTAINERS)):
        return []
    items = list(values.values()) if isinstance(values, dict) else values
    found = []
    # A long list of numbers is data.
    for item in () if len(items) > 16 and type(items[0]) in _SCALARS else items:
        if type(item) not in _SCALARS:
            found += [item] if isinstance(item, Tensor) else tensors_in(item, depth - 1)
    return found


class Operations:
    def __init__(self, observed: Observed, in_module: Callable[[], bool]) -> None:
        self.flows = Flows()
        self.used: dict[Param, Site] = {}
        self.on_data: set[Param] = set()
        self.call: Site | None = None
        """Where the running network was called."""
        self.differentiated = 0
        self.last_reached = 0
        """By the last backward, and so what an input's `.grad` was computed from."""
        self.scale = 1.0
        """Of the last `autograd.grad` on a scaled loss."""
        self._observed = observed
        self._registry = observed.registry
        self._in_module = in_module
        self._orphans: tuple[set[Param], set[Param]] = set(), set()
        self._no_grad: Site | None = None

    def saw(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        if name == "autograd.grad":
            for leaf in filter(None, map(self._registry.find, tensors_in([*args[1:2], kwargs.get("inputs")]))):
                leaf.always_read |= not leaf.param.owners and leaf.opaque  # an input, such as collocation points
        if name == "_set_grad_enabled":
            self._no_grad = None if args[0] else self._no_grad or call_site()
        elif name in ("register_hook", "retain_grad"):
            if args[0].grad_fn:
                args[0].grad_fn.metadata[TAPPED] = True
        elif name in _EXITS:
            if type(result).__module__ == "numpy" and not self.flows.of(args[0]):
                self.flows.lent.add(address(args[0]))
            if flow := self._flow(name, [args[0]], cut=True):
                self.flows.left_torch(result, StopGradient(name, call_site()), flow)
        elif name == "broadcast_tensors":
            for given, output in zip(tensors_in(args), result, strict=True):
                self._computed(Operation(name, [given], {}, [given], [output]))
        elif name in _GATHERS and len(args) > 1:
            self._computed(Operation(name, args, kwargs, tensors_in(args[1]), tensors_in(args[0])))
        elif name in _ENTRIES:
            self._entered(name, args[name == "new_tensor" :][:1], result)
        elif outputs := tensors_in(args[0] if name == "__setitem__" else result):
            if name in _OF_FIRST:
                self._computed(Operation(name, args, kwargs, tensors_in(args[:1]), outputs))
            elif not (name.endswith("_like") or name.startswith("new_")):
                self._computed(Operation(name, args, kwargs, tensors_in([*args, *kwargs.values()]), outputs))

    def _entered(self, name: str, data: Sequence[Any], result: Tensor) -> None:
        if tensors := tensors_in(data):
            self._computed(Operation(name, data, {}, tensors, [result]))
        elif data:
            numbers = data[0][:16] if isinstance(data[0], list | tuple) else data
            self.flows.put(result, merged(map(self.flows.of_number, numbers)))

    def _computed(self, operation: Operation) -> None:
        name, args, _, inputs, outputs = operation
        node: Node = next((output.grad_fn for output in outputs if output.grad_fn), None)
        if node and SITE not in node.metadata:
            node.metadata[SITE] = call_site()
            if name in _ADDS or name in _SUBTRACTS:
                node.metadata[OPERANDS] = self._operands(name, args, outputs[0])
        if self._in_module() or (node and len(inputs) > 1):
            self._note_uses(inputs)
        kept = node is not None or any(output.requires_grad and output is inputs[0] for output in outputs[:1] if inputs)
        if name == "autograd.grad" and kept:
            for tensor in inputs:
                self.differentiated |= self._live(tensor)
        flow = self._rescaled(name, args, self._flow(name, inputs, cut=not kept), inputs, kept)
        if name in _ADDS or name in _SUBTRACTS or name == "mul":
            flow = merged([flow, *map(self.flows.of_number, args[:2])])
        for output in outputs:
            if not isinstance(output, nn.Parameter):
                self.flows.put(output, flow)
        self._observed.notify(Probe.operation, operation)

    def _note_uses(self, inputs: list[Tensor]) -> None:
        leaves = [leaf for leaf in map(self._registry.find, inputs) if leaf]
        if first := [leaf.param for leaf in leaves if leaf.param not in self.used]:
            self.used.update(dict.fromkeys(first, call_site()))
        others = [tensor for tensor in inputs if not self._registry.find(tensor)] if leaves else []
        if others and not any(tensor.grad_fn or self.flows.of(tensor) for tensor in others):
            self.on_data.update(leaf.param for leaf in leaves if leaf.param.owners)
        if (orphans := [leaf.param for leaf in leaves if not leaf.param.owners]) and len(leaves) < len(inputs):
            masks = [self._live(tensor) for tensor in inputs]
            on_output = any(mask & owner.mask for mask in masks for owner in self._registry.owners.values())
            self._orphans[on_output].update(orphans)

    def take_measuring(self) -> Params:
        on_data, on_output = self._orphans
        self._orphans = set(), set()
        return frozenset(on_data & on_output)

    def _flow(self, name: str, inputs: list[Tensor], cut: bool) -> Flow:
        flows = [self.flows.of(tensor) or self.flows.of_array(tensor) for tensor in inputs]
        for tensor in inputs:
            if tensor.requires_grad:
                if cut and (mask := self._live(tensor) or (name == "grad" and self.last_reached)):
                    derivative = name in ("autograd.grad", "grad")
                    sources = frozenset() if derivative else sources_of(tensor.grad_fn)
                    flows.append({self._cut(name): Behind(mask, sources)})
            elif (leaf := self._registry.find(tensor)) and leaf.param.owners:
                outermost = self.call if self._in_module() and self.call else call_site()
                flows.append({StopGradient("frozen", outermost): Behind(leaf.bit)})
        return merged(flows)

    def _live(self, tensor: Tensor) -> int:
        if tensor.grad_fn:
            return reach(tensor.grad_fn, self._registry) & ~(INPUT | HIDDEN)
        leaf = self._registry.find(tensor)
        return leaf.bit if leaf else 0

    def _cut(self, name: str) -> StopGradient:
        if torch.is_grad_enabled() or name in _EXITS:
            return StopGradient(name.strip("_"), call_site())
        # These turn gradients off as well, though nobody asked for that.
        for frame in frames():
            if frame.f_code is CheckpointFunction.forward.__code__:
                self._no_grad = None
                return StopGradient("checkpoint", call_site(frame))
            if frame.f_code.co_name == "sample" and frame.f_globals.get("__package__") == "torch.distributions":
                return StopGradient("sample", call_site())
        return StopGradient("no_grad", self._no_grad or call_site())

    def _operands(self, name: str, args: Sequence[Any], result: Tensor) -> list[Operand]:
        sides = list(args[0] if name == "stack" else args[:2]) if args else []
        operands = []
        for side in sides:
            if not isinstance(side, Tensor):
                if isinstance(side, Real):
                    operands.append(Operand(None, self.flows.of_number(side), float(side), False))
                continue
            node: Any = side.grad_fn
            value = float(side.detach().real) if side.numel() == 1 else None
            if side is result:  # added in place: what it was is one step back
                node = node.next_functions[0][0]
                if value is not None and len(sides) > 1:
                    other = float(sides[1].detach() if isinstance(sides[1], Tensor) else sides[1])
                    value = value - other if name in _ADDS else value + other
            per_sample = name in _ADDS and side.ndim > 0 and side.numel() == len(side)
            age = node._sequence_nr() if node else None
            operands.append(Operand(age, dict(self.flows.of(side)), value, per_sample))
        return operands

    def _rescaled(self, name: str, args: Sequence[Any], flow: Flow, inputs: list[Tensor], kept: bool) -> Flow:
        """Follow the AMP scale that a differentiable `autograd.grad` leaves in its result."""
        if name == "autograd.grad" and kept and inputs and inputs[0].grad_fn:
            if (scale := min(scales_of(inputs[0].grad_fn))) > 1:
                self.scale = scale
                return {**flow, StopGradient(SCALED, call_site()): Behind(INPUT)}
        elif self.scale > 1 and any(cut.how == SCALED for cut in flow) and _unscales(name, args, self.scale):
            return {cut: behind for cut, behind in flow.items() if cut.how != SCALED}
        return flow


def _unscales(name: str, args: Sequence[Any], scale: float) -> bool:
    if name not in _SCALINGS:
        return name.startswith("_foreach")
    numbers = [a for a in args if isinstance(a, int | float) or (isinstance(a, Tensor) and a.numel() == 1)]
    constants = [abs(float(n)) for n in numbers if not getattr(n, "requires_grad", False)]
    if name.startswith("mul"):
        return any(constant * scale <= _MERGED_WITH_SCALE for constant in constants)
    return not constants or any(constant * _MERGED_WITH_SCALE >= scale for constant in constants)
