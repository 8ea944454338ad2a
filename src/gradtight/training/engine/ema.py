"""An exponential moving average of a module's weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from gradtight._torch.unwrapping import plain_names, reshard
from gradtight.errors import GradtightError
from gradtight.training.dtensors import sharded_like
from gradtight.training.engine.callbacks import Callback
from gradtight.training.engine.phase import Phase
from gradtight.training.gradients import by_placement


class EMA(Callback):
    """After each step that moves a parameter of `module`: `average += (1 - decay) * (parameter - average)`.

    Give it to `Engine(callbacks=...)`, which also checkpoints it, or call `update()` in a loop of your own.
    Averages start at the weights that training starts from, or that a layer has when it is added, and have at least
    32 bits. Buffers are not averaged. `decay` may be changed at any time.
    """

    def __init__(self, module: nn.Module, decay: float = 0.999) -> None:
        if not 0 <= decay <= 1:
            raise GradtightError(f"EMA's decay must be between 0 and 1, not {decay}.")
        self.module = module
        self.decay = decay
        self._applied = False
        self._start()
        self._started = False

    def update(self) -> None:
        """Average all of the module's parameters once."""
        self._follow()
        self._average(self._parameters)

    @contextmanager
    def applied(self) -> Iterator[nn.Module]:
        """Within the block the module has the averaged weights; after it, its own again."""
        self._follow()
        own = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}
        was_applied, self._applied = self._applied, True
        try:
            self._assign(self._averages)
            yield self.module
        finally:
            self._assign(own)
            self._applied = was_applied

    def state_dict(self) -> dict[str, Tensor]:
        """The averages, under the names that the module without wrappers gives its parameters."""
        self._follow()
        return dict(self._averages)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._start()
        shapes = [{name: t.shape for name, t in tensors.items()} for tensors in (state, self._averages)]
        if differing := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
            raise GradtightError(f"This EMA state is of another module: {', '.join(differing)} differ.")
        for name, average in self._averages.items():
            average.copy_(sharded_like(state[name], average))

    def fit_start(self, engine: Any) -> None:
        self.batch_start(engine, None)

    def batch_start(self, engine: Any, batch: Any) -> None:
        # Since construction the module may have been moved, loaded, sharded or given rank 0's weights.
        if self._started:
            self._follow()
        else:
            self._start()

    def after_step(self, engine: Any, phase: Phase) -> None:
        self._average([self._names[each] for each in phase.updater.parameters() if each in self._names])

    def _start(self) -> None:
        self._parameters: dict[str, Tensor] = {}
        self._averages: dict[str, Tensor] = {}
        self._match_parameters()
        self._started = True

    def _follow(self) -> None:
        """Layers may have been added, removed, replaced or resized since."""
        known = [(id(self._parameters[name]), average.shape) for name, average in self._averages.items()]
        if known != [(id(each), each.shape) for each in self.module.parameters() if not nn.parameter.is_lazy(each)]:
            self._match_parameters()

    def _match_parameters(self) -> None:
        reshard([self.module])
        parameters: dict[str, Tensor] = plain_names(self.module, dict(self.module.named_parameters()))
        if any(map(nn.parameter.is_lazy, parameters.values())):
            raise GradtightError("EMA needs initialised weights. Run the lazy module once before making it.")
        known = {self._parameters[name]: average for name, average in self._averages.items()}
        names, averages = {parameter: name for name, parameter in parameters.items()}, {}
        for name, parameter in parameters.items():
            average = known.get(parameter)
            old = self._parameters.get(name)
            if average is None and old is not None and old not in names and _is_copy(parameter, old):
                average = self._averages[name].to(parameter.device)
            if average is None or average.shape != parameter.shape:
                # In 16 bits, a step of a thousandth would be rounded away.
                average = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32), copy=True)
            averages[name] = average
        self._parameters, self._averages, self._names = parameters, averages, names

    @torch.no_grad()
    def _average(self, names: Iterable[str]) -> None:
        if self._applied:
            raise GradtightError("A step was taken on the averaged weights. Leave `ema.applied()` first.")
        self._started = True
        averages = {self._parameters[name]: self._averages[name] for name in names}
        update = get_ema_multi_avg_fn(self.decay)
        for group in by_placement(each for each, average in averages.items() if each.dtype == average.dtype):
            update([averages[each] for each in group], group, None)
        for each, average in averages.items():
            if each.dtype != average.dtype:  # one at a time, so that there is never a wide copy of them all
                update([average], [each.to(average.dtype)], None)

    @torch.no_grad()
    def _assign(self, values: dict[str, Tensor]) -> None:
        # FSDP2's gathered copies and autocast's 16-bit copies would both outlive the change.
        reshard([self.module])
        torch.clear_autocast_cache()
        for name, parameter in self._parameters.items():
            parameter.copy_(values[name])


def _is_copy(new: Tensor, old: Tensor) -> bool:
    """Whether a parameter has only been made anew, as by `load_state_dict(assign=True)`, and is not a new layer's."""
    return type(new) is type(old) and new.shape == old.shape and torch.equal(new, old.to(new))
