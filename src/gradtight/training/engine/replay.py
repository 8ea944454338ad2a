"""Running a microbatch's forward again as it first ran."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from gradtight._torch.autograd import is_capturing
from gradtight._torch.pytree import map_tensors, tensors_in
from gradtight.errors import GradtightError
from gradtight.training import calls
from gradtight.training.buffers import modules_with_buffers
from gradtight.training.engine.microbatches.buffers import ModuleState, PartBuffers
from gradtight.training.engine.precision import Precision, rounding
from gradtight.training.engine.setup import Setup
from gradtight.training.updater.buffer_guard import unseen_modules
from gradtight.training.watcher import eager_only

# How far a replay may be from the first run, as a share of its norm, for some kernels sum in no fixed order. In 16 bits
# or TF32 a few roundings come to more than that.
TOLERANCE = 1e-4
ROUNDINGS = 8


class ReplayState:
    """The buffers and the weights that a batch's first forwards saw."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._networks: set[nn.Module] = set()  # those that have run since the last `save_target_networks`
        self._buffers: dict[nn.Module, ModuleState] = {}
        self._weights: dict[Tensor, Tensor] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Round a first forward: each network's buffers are saved as it is first called."""
        self._save_buffers(unseen_modules())
        with calls.watching(self._before_call):
            yield

    @contextmanager
    def replaying(self, buffers: PartBuffers) -> Iterator[None]:
        """Inside, the saved buffers and weights stand in for the present ones."""
        present = {parameter: parameter.data for parameter in self._weights}
        with buffers.replaying(self._buffers):
            try:
                _assign(self._weights)
                yield
            finally:
                _assign(present)

    def save_weights(self, weights: Iterable[Tensor]) -> None:
        for weight in weights:
            if weight not in self._weights:
                self._weights[weight] = weight.detach().clone()

    def save_target_networks(self) -> None:
        """A callback may move a target network after a step.

        Such a network is no larger than those that are trained. A larger one is a frozen teacher, and too dear to copy:
        if that changes, `as_at_first` refuses.
        """
        if self._setup.has_shards:
            return
        trained = self._setup.trained
        while self._networks:
            weights = [each for each in self._networks.pop().parameters() if each not in trained]
            if weights and _size(weights) <= _size(trained):
                self.save_weights(weights)

    def _before_call(self, network: nn.Module, *_: object) -> None:
        self._networks.add(network)
        self._save_buffers(modules_with_buffers(network))

    def _save_buffers(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self._buffers:
                self._buffers[module] = ModuleState(module)


def as_at_first(replayed: Any, first: Any, precision: Precision) -> Any:
    """The replayed outputs, with the first run's own tensors wherever no graph is needed. The rest must agree."""
    pairs = list(zip(tensors_in(replayed), firsts := tensors_in(first), strict=False))
    agree = (_agree(again, once, precision) is not False for again, once in pairs if once.requires_grad)
    if len(pairs) < len(firsts) or not all(agree):
        raise GradtightError(
            "The forward gave other values when it was replayed for a microbatch. If it draws from a random "
            "generator of its own, name that in Engine(state=...). It must not keep state outside its modules' "
            'buffers, or read any that an earlier phase changes; give such a phase forward="fresh". If only '
            "the order of a GPU's sums differs, call torch.use_deterministic_algorithms(True)."
        )
    chosen = (again if once.requires_grad else once for again, once in pairs)
    return map_tensors(lambda again: next(chosen, again), replayed)


@eager_only
def _agree(again: Tensor, once: Tensor, precision: Precision) -> bool:
    if again.shape != once.shape:
        return False
    if again.layout != torch.strided or is_capturing() or torch.equal(again, once):
        return True
    share = max(TOLERANCE, ROUNDINGS * rounding(precision, once))
    wide = torch.promote_types(once.dtype, torch.float32)
    # Masked logits hold -Inf, and a bad batch NaN.
    again, once = (each.detach().to(wide).nan_to_num(0, 0, 0) for each in (again, once))
    return not (again - once).norm() > share * once.norm()


def _assign(values: dict[Tensor, Tensor]) -> None:
    for parameter, value in values.items():
        parameter.data = value
    torch.clear_autocast_cache()


def _size(weights: Iterable[Tensor]) -> int:
    return sum(each.numel() for each in weights if not nn.parameter.is_lazy(each))
