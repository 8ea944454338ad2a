"""The place in an epoch, after the number of ranks has changed."""

from fractions import Fraction
from typing import Any

from gradtight.training.distributed.world import world_size
from gradtight.training.fit.data.batches import Batches
from gradtight.training.fit.data.sources import has_state


def place_on_other_ranks(saved: dict[str, Any], batches: Batches, ranks: int) -> tuple[dict[str, int], str | None]:
    """The place at which no sample is repeated or left out, or else the reason why there is none."""
    old, now = saved["appearance"], batches.appearance
    place = {"epoch": saved["epoch"], "taken": saved["taken"]}
    # Without a distributed sampler, each rank may hold only its own share of the data.
    if old and (old["samples_per_step"] or now.samples_per_step) and (found := now.other_contents(old)):
        return place, found
    if not saved["taken"]:
        return place, None
    ratio = _new_steps_per_old_step(old, batches, ranks)
    if ratio is None or (saved["taken"] * ratio).denominator != 1:
        return place, (
            f"{ranks} rank(s) stopped after {saved['taken']} batches of epoch {saved['epoch']}, and no batch of "
            f"{world_size()} rank(s) is known to begin at that sample (one does if the total batch size is kept)"
        )
    return place | {"taken": int(saved["taken"] * ratio)}, None


def _new_steps_per_old_step(old: dict[str, Any] | None, batches: Batches, ranks: int) -> Fraction | None:
    now = batches.appearance
    if old is None:  # Version 0.1 did not record the batch size.
        return None if now.samples_per_step else Fraction(1)
    before = old["samples_per_step"] or (old["batch_size"] if ranks == 1 else None)
    after = now.samples_per_step or (now.batch_size if world_size() == 1 else None)
    if before and after:
        return Fraction(before, after)
    if old["length"] == now.length and (now.length or has_state(batches.loader)):
        return Fraction(1)
    if old["length"] and now.length and old["length"] * ranks == now.length * world_size():
        return Fraction(ranks, world_size())
    return None
