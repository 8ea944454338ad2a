"""The insides of activation checkpointing. torch compares a recomputation's shapes, and has no hook for its values."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint  # noqa: F401 - `alias` imports nothing
from torch import Tensor

from gradtight._torch.check import alias, guarded, require

# The node of a reentrant checkpoint, which is also its forward's `ctx`.
ReentrantNode = alias("torch.utils.checkpoint.CheckpointFunction._backward_cls")
# The state of one checkpoint with `use_reentrant=False`.
CheckpointFrame = alias("torch.utils.checkpoint._CheckpointFrame")
RECOMPUTED = "check_recomputed_tensors_match"
"""The frame's method that is called after each recomputation, with the id of the backward."""
require(f"torch.utils.checkpoint._CheckpointFrame.{RECOMPUTED}")


@guarded
def on_save(frame: Any, saving: Callable[[Tensor], object]) -> None:
    """Tell of each tensor that the forward would have kept for the backward, in order."""
    describe, holders = frame.metadata_fn, frame.weak_holders
    told = 0

    def metadata(tensor: Tensor) -> Any:
        nonlocal told
        if told < len(holders):  # torch asks again for each recomputed tensor
            told += 1
            saving(tensor)
        return describe(tensor)

    frame.metadata_fn = metadata


@guarded
def recomputed_tensors(frame: Any, backward_id: object) -> list[tuple[int, Tensor]]:
    """Those that the graph still needs, each with its place in that order."""
    found = []
    for index, reference in enumerate(frame.weak_holders):
        holder = reference()
        handle = holder.handles.get(backward_id) if holder else None
        if handle is not None:
            found.append((index, frame.recomputed[backward_id][handle]))
    return found
