"""Which operation of a backward first made a NaN or Inf. Only those that can divide by zero are watched."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from gradtight._torch.node_kinds import is_custom, label, operation
from gradtight._torch.nodes import Node
from gradtight.audit.events import Culprit
from gradtight.probe.hooks import Hooks
from gradtight.probe.sites import Site
from gradtight.probe.values import dense

_SINGULAR = frozenset(
    {"Sqrt", "Rsqrt", "Pow", "Div", "Reciprocal", "Log", "Log2", "Log10", "Log1P", "Logit", "Xlogy", "Exp"}
    | {"Acos", "Asin", "Acosh", "Atanh", "Atan2", "Angle", "Hypot", "Std", "StdMean", "Logsumexp", "CtcLoss"}
    | {"LinalgSvd", "LinalgEigh", "LinalgCholeskyEx", "LinalgSlogdet", "LinalgInvEx", "LinalgQr"}
)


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
        self._passed: list[tuple[Culprit, list[Tensor], list[Tensor]]] = []
        self._handles = [
            node.register_hook(partial(hooks.run, self._note, Culprit(label(node), site, True))) for node, site in nodes
        ]

    def disarm(self) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles.clear()

    def culprit(self) -> Culprit | None:
        return next((who for who, made, given in self._passed if _finite(given) and not _finite(made)), None)

    def _note(self, culprit: Culprit, made: Any, given: Any) -> None:
        self._passed.append((culprit, _sums(made), _sums(given)))


def _sums(gradients: Iterable[Tensor | None]) -> list[Tensor]:
    return [dense(gradient).float().sum() for gradient in gradients if gradient is not None]


def _finite(sums: list[Tensor]) -> bool:
    return all(total.isfinite() for total in sums)
