"""Skipping a phase on all ranks when one of them skips it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import TypeVar

import torch
from torch import nn

from gradtight.errors import GradtightError
from gradtight.training.distributed.rank_group import RankGroup

Result = TypeVar("Result")


class _SkippedElsewhereError(BaseException):  # so that it passes a loss's own `except Exception`
    pass


def on_all_or_none(
    compute: Callable[[], Result | None], group: RankGroup, modules: Sequence[nn.Module]
) -> Result | None:
    """`compute()`, or None if it returns None on any rank.

    A rank may return early, and the forward of each of `modules` would wait for it for ever. So the ranks also
    check on each other before any of those forwards.
    """

    def anyone_skips(state: str) -> bool:
        states = set(group.all_gather(state))
        if states == {"forward", "done"}:
            raise GradtightError(
                "One rank has finished its loss while another is calling a network that communicates in its forward "
                "(FSDP2, or DDP with buffers). Call such networks equally often on all ranks."
            )
        return "skip" in states

    def before_forward(*_: object) -> None:
        if anyone_skips("forward"):
            raise _SkippedElsewhereError

    try:
        with ExitStack() as hooks:
            for module in modules:
                hooks.enter_context(
                    module.register_forward_pre_hook(torch.compiler.disable(before_forward), prepend=True)
                )
            result = compute()
    except _SkippedElsewhereError:
        return None
    return None if anyone_skips("skip" if result is None else "done") else result
