"""Running a microbatch's forward again as it first ran."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gradtight._torch.pytree import map_tensors, tensors_in
from gradtight.errors import GradtightError


@contextmanager
def swapped(weights: dict[Tensor, Tensor]) -> Iterator[None]:
    """The parameters have these values inside."""
    present = {parameter: parameter.data for parameter in weights}

    def install(values: dict[Tensor, Tensor]) -> None:
        for parameter, value in values.items():
            parameter.data = value
        torch.clear_autocast_cache()

    install(weights)
    try:
        yield
    finally:
        install(present)


def as_at_first(replayed: Any, first: Any) -> Any:
    """The replayed outputs, with the first run's own tensors wherever no graph is needed. The rest must agree."""
    pairs = list(zip(tensors_in(replayed), firsts := tensors_in(first), strict=False))
    if len(pairs) < len(firsts) or not all(_agree(again, once) for again, once in pairs if once.requires_grad):
        raise GradtightError(
            "The forward gave other values when it was replayed for a microbatch. If it draws from a random "
            "generator of its own, name that in Engine(state=...). It must not keep state outside its modules' "
            'buffers, or read any that an earlier phase changes; give such a phase forward="fresh".'
        )
    chosen = (again if once.requires_grad else once for again, once in pairs)
    return map_tensors(lambda again: next(chosen, again), replayed)


def refuse_link(others: Sequence[Callable[[], Any]], _: Tensor) -> None:
    """A hook for an output that others were made from, once they have all been cut from their graph."""
    tensors = [reference() for reference in others]
    if any(each is not None and each._use_count() > 1 for each in tensors):  # a graph holds it; no public name
        raise GradtightError(
            "This loss differentiates by one output of the forward and uses another that was made from it. With "
            'microbatches that graph is gone after the first phase. Give this phase forward="fresh".'
        )


def _agree(again: Tensor, once: Tensor) -> bool:
    if again.shape != once.shape:
        return False
    if again.layout != torch.strided or torch.equal(again, once):
        return True
    # The tolerance is for kernels that sum in no fixed order. Masked logits hold -Inf, and a bad batch NaN.
    share, wide = max(1e-4, 8 * torch.finfo(once.dtype).eps), torch.promote_types(once.dtype, torch.float32)
    again, once = (each.detach().to(wide).nan_to_num(0, 0, 0) for each in (again, once))
    return not (again - once).norm() > share * once.norm()
