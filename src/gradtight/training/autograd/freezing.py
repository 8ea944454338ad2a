"""Parameters that are frozen for a while, and a record of them from which any interrupted change can be finished."""

import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor

from gradtight._torch.nodes import Node
from gradtight.training.autograd.reentrant import frozen_arguments


class _Record(threading.local):
    def __init__(self) -> None:
        self.frozen: list[Tensor] = []


_record = _Record()


def frozen_count() -> int:
    return len(_record.frozen)


def freeze(parameters: Iterable[Tensor]) -> None:
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    _record.frozen += trainable
    _require_grad(trainable, False)


def thaw(keep: int) -> None:
    """All but the first `keep` that were frozen."""
    _require_grad(_record.frozen[keep:], True)
    del _record.frozen[keep:]


@contextmanager
def thawing_arguments(nodes: Iterable[Node]) -> Iterator[list[Tensor]]:
    """While one of these reentrant nodes runs, the frozen parameters that it was given require gradient again."""
    thawed = []
    with ExitStack() as hooks:
        for node in nodes:
            if given := frozen_arguments(node, _record.frozen):
                hooks.enter_context(node.register_prehook(partial(_require_grad, given, True)))
                hooks.enter_context(node.register_hook(partial(_require_grad, given, False)))
                thawed += given
        yield thawed


def _require_grad(parameters: list[Tensor], value: bool, *_: object) -> None:
    for parameter in parameters:
        parameter.requires_grad = value
