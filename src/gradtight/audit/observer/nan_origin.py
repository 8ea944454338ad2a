"""Which operation of a backward first made a NaN or Inf. Only those that can divide by zero are watched."""

import math
import re
from collections import deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from gradtight._torch.node_kinds import is_custom, label, operation
from gradtight._torch.nodes import Node, inputs_first
from gradtight.audit.events import NanOrigin
from gradtight.audit.observer.graph_changes import MOST_SITES
from gradtight.audit.observer.loss_graph import LossGraph
from gradtight.audit.observer.probe import LiveStep, Observed, Operation, Probe
from gradtight.probe.backwards import BackwardCall
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site, call_site
from gradtight.probe.values import dense, extremes, is_finite

_SINGULAR = frozenset(
    {"Sqrt", "Rsqrt", "Pow", "Div", "Reciprocal", "Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy", "Exp"}
    | {"Acos", "Asin", "Acosh", "Atanh", "Atan2", "Angle", "Hypot", "Std", "StdMean", "Logsumexp", "CtcLoss"}
    | {"LinalgSvd", "LinalgEigh", "LinalgCholeskyEx", "LinalgSlogdet", "LinalgInvEx", "LinalgQr"}
)
_CAN_FAIL = re.compile(r"log|sqrt|pow|div|exp$|recipr|^a(cos|sin|tanh)|softmax|mean|std|var$|entropy|loss|attention")
_MOST_TRIPWIRES = 64


class NanOriginProbe(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._in_forward: NanOrigin | None = None
        self._singular: dict[Site, list[tuple[str, Site | None]]] = {}
        # What is needed to explain a non-finite gradient, for the last few backwards.
        self._evidence: deque[tuple[bool, NanOrigin | None, Tripwire | None]] = deque(maxlen=8)

    def operation(self, operation: Operation) -> None:
        name, output = operation.name, operation.outputs[0]
        if self._in_forward or not _CAN_FAIL.search(name) or not output.is_floating_point():
            return
        low, high = extremes(output)
        # -Inf alone is how masks are written.
        bad = not high < math.inf or (low == -math.inf and name.startswith("log") and "softmax" not in name)
        inputs = (each for each in operation.inputs if each is not output)
        if bad and all(is_finite(each) or extremes(each)[1] < math.inf for each in inputs):
            self._in_forward = NanOrigin(name.strip("_"), call_site(), in_backward=False)

    def backward_begin(self, call: BackwardCall, graph: LossGraph | None) -> None:
        tripwire = self._arm(call, graph)
        self._evidence.append((call.finite, self._in_forward, tripwire))
        self._in_forward = None
        if tripwire:
            self.observed.sampling.suspect()

    def backward_end(self, call: BackwardCall, error: BaseException | None) -> None:
        if tripwire := self._evidence[-1][2]:
            tripwire.disarm()

    def step_ready(self, step: LiveStep) -> None:
        if step.event and (step.event.norm is None or not math.isfinite(step.event.norm)):
            step.event.culprit = self._origin()

    def _origin(self) -> NanOrigin | None:
        for finite, forward, tripwire in self._evidence:
            if not finite:
                return forward or (tripwire and tripwire.culprit()) or NanOrigin(None, None, in_backward=False)
            if tripwire and (found := tripwire.culprit()):
                return found
        return None

    def _arm(self, call: BackwardCall, graph: LossGraph | None) -> "Tripwire | None":
        """Between full traces, only a loss that is known to have a singular operation is walked."""
        known = self._singular.get(call.site, [])
        if graph is None and not 0 < len(known) <= _MOST_TRIPWIRES:
            return None
        order = graph.edges if graph else inputs_first(loss.grad_fn for loss in call.losses if loss.grad_fn)
        nodes = [node for node in order if is_singular(node)][-4 * _MOST_TRIPWIRES :]
        sites: list[Site | None] = [None] * len(nodes)
        if [name for name, _ in known] == list(map(label, nodes)):
            sites = [site for _, site in known]
        if graph and (call.site in self._singular or len(self._singular) < MOST_SITES):
            sites = [site or graph.site_of(node) for node, site in zip(nodes, sites, strict=True)]
            self._singular[call.site] = list(zip(map(label, nodes), sites, strict=True))
        return Tripwire(self.observed.hooks, zip(nodes, sites, strict=True)) if nodes else None


def is_singular(node: Node) -> bool:
    name = operation(node)
    if name == "Div":
        return len(node.next_functions) > 1 and node.next_functions[1][0] is not None
    if type(node).__name__ == "PowBackward0":
        # Private: the exponent, a plain number.
        return bool(node._saved_exponent.real < 1)
    # A function of the program's own has no promise to keep.
    return name in _SINGULAR or is_custom(node)


class Tripwire:
    """Sums what goes into and out of each node, and waits for those sums only when asked."""

    def __init__(self, hooks: Hooks, nodes: Iterable[tuple[Node, Site | None]]) -> None:
        self._passed: list[tuple[NanOrigin, list[Tensor], list[Tensor]]] = []
        self._handles = [
            node.register_hook(partial(hooks.run, self._note, NanOrigin(label(node), site, True)))
            for node, site in nodes
        ]

    def disarm(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def culprit(self) -> NanOrigin | None:
        return next((who for who, made, given in self._passed if _finite(given) and not _finite(made)), None)

    def _note(self, culprit: NanOrigin, made: Any, given: Any) -> None:
        self._passed.append((culprit, _sums(made), _sums(given)))


def _sums(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    return [dense(gradient).float().sum() for gradient in gradients if gradient is not None]


def _finite(sums: list[Tensor]) -> bool:
    return all(total.isfinite() for total in sums)
