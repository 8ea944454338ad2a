"""Who scales the loss and takes the step: the Updater itself, or the framework that has wrapped its optimizer.

Lightning, Fabric and Accelerate unscale inside their wrapper's `step`, so there the gradients are left scaled.
None of them gives a public way from the wrapper to the scaler.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradtight.errors import GradtightError
from gradtight.training.discovery import instances_of
from gradtight.training.dtensors import mixing_shards_and_tensors
from gradtight.training.updater import labels

_WRAPPERS = [
    ("lightning.pytorch.core.optimizer", "LightningOptimizer"),
    ("pytorch_lightning.core.optimizer", "LightningOptimizer"),
    ("lightning.fabric.wrappers", "_FabricOptimizer"),
    ("lightning_fabric.wrappers", "_FabricOptimizer"),
    ("accelerate.optimizer", "AcceleratedOptimizer"),
]

_hosts: WeakSet["Host"] = WeakSet()


class Host:
    """A plain optimizer, or a wrapper that leaves scaling to its caller."""

    def __init__(self, optimizer: Any, owner: str) -> None:
        self.optimizer = self.inner = optimizer
        self.owner = owner
        self.scaler: GradScaler | None = None
        self.borrows_scaler = self._is_unscaled = False

    def adopt(self, scaler: GradScaler) -> None:
        """Become the one driver of this scaler."""
        if not scaler.is_enabled():
            return
        if self.scaler is not None:
            raise GradtightError(
                f"{self.owner} was given a scaler, but its optimizer's framework already scales the loss. "
                "Leave out `scaler`: the Updater uses the framework's."
            )
        for other in _hosts:
            if other.scaler is scaler:
                raise GradtightError(
                    f"{self.owner} was given the scaler that {other.owner} drives. One's overflow would change the "
                    "scale under the other's gradients. Give each Updater a GradScaler of its own."
                )
        self.scaler = scaler
        _hosts.add(self)

    def scale(self, device: torch.device) -> Tensor | None:
        """The present loss scale, with no wait for the device."""
        return None if self.scaler is None else self.scaler.scale(torch.ones((), device=device))

    def differentiating(self) -> AbstractContextManager[None]:
        return nullcontext()

    def backward(self, loss: Tensor, inputs: list[Any], retain_graph: bool) -> None:
        scaled = loss if self.scaler is None else self.scaler.scale(loss)
        torch.autograd.backward(scaled, inputs=inputs, retain_graph=retain_graph)

    def unscale(self, parameters: Sequence[Tensor]) -> Tensor | None:
        """Unscale the gradients if that is our part, and return the scale that is left on them."""
        assert self.scaler is not None
        scale = self.scale(parameters[0].device)  # this also wakes a scaler that was loaded and has not scaled yet
        if self.borrows_scaler:
            return scale
        if self._is_unscaled:  # an exception came between the last unscaling and its step
            self.scaler.update(self.scaler.get_scale())
        self._is_unscaled = True
        with mixing_shards_and_tensors(parameters):
            self.scaler.unscale_(self.optimizer)
        return None

    def step(self, *closure: Any) -> None:
        # Not scaler.step: that would tell a wrapper of an overflow, but not the fused optimizer inside it.
        labels.step(self.optimizer, *closure)
        if self.scaler is not None:
            self._update_scale()

    def skip(self) -> None:
        if self.borrows_scaler:
            self.step()  # the framework's scaler sees the overflow, skips, and backs off
        self._update_scale()

    def _update_scale(self) -> None:
        if self.scaler is not None and not self.borrows_scaler:
            self.scaler.update()
            self._is_unscaled = False

    def _borrow(self, scaler: GradScaler | None) -> None:
        self.inner = self.optimizer.optimizer
        if scaler is not None and scaler.is_enabled():
            self.scaler, self.borrows_scaler = scaler, True

    def _refuse_own_backward(self, name: str) -> None:
        if any(engine in name.lower() for engine in ("deepspeed", "megatron", "xla")):
            raise GradtightError(f"{self.owner} cannot run under {name}, which owns the gradients. Use DDP or FSDP2.")


class LightningHost(Host):
    def __init__(self, optimizer: Any, owner: str) -> None:
        super().__init__(optimizer, owner)
        self._strategy = optimizer._strategy
        self._refuse_own_backward(self._strategy.__class__.__name__)
        self._borrow(getattr(self._strategy.precision_plugin, "scaler", None))

    def backward(self, loss: Tensor, inputs: list[Any], retain_graph: bool) -> None:
        # As manual_backward, with its hooks, but without arming DDP's reducer.
        plugin, module = self._strategy.precision_plugin, self._strategy.lightning_module
        loss = plugin.pre_backward(loss, module)
        scaled = loss if self.scaler is None or self.borrows_scaler else self.scaler.scale(loss)  # or the plugin has
        self._refuse_narrow_hook(module.backward)
        plugin.backward(scaled, module, None, inputs=inputs, retain_graph=retain_graph)
        plugin.post_backward(loss, module)

    def step(self, *closure: Any) -> None:
        # In automatic optimization and 16 bits, Lightning takes a closure without a result for a skipped batch.
        super().step(*(closure or ([lambda: True] if self.borrows_scaler else [])))

    def _refuse_narrow_hook(self, backward: Any) -> None:
        try:
            inspect.signature(backward).bind(None, inputs=(), retain_graph=False)
        except TypeError:
            raise GradtightError(
                f"{self.owner} must tell the LightningModule's backward hook which parameters to differentiate by. "
                "Give the hook *args and **kwargs, and pass them on to loss.backward."
            ) from None


class FabricHost(Host):
    def __init__(self, optimizer: Any, owner: str, wrappers: Any) -> None:
        super().__init__(optimizer, owner)
        self._wrappers = wrappers
        self._refuse_own_backward(type(optimizer._strategy).__name__)
        self._borrow(getattr(optimizer._strategy.precision, "scaler", None))

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """Fabric's modules refuse any backward but `fabric.backward`, lest it miss the scale. Ours has it."""
        self._wrappers._in_fabric_backward = True
        try:
            yield
        finally:
            self._wrappers._in_fabric_backward = False

    def backward(self, loss: Tensor, inputs: list[Any], retain_graph: bool) -> None:
        with self.differentiating():
            super().backward(loss, inputs, retain_graph)


class AccelerateHost(Host):
    def __init__(self, optimizer: Any, owner: str) -> None:
        super().__init__(optimizer, owner)
        self._refuse_own_backward(optimizer.accelerator_state.distributed_type.value)
        self._borrow(optimizer.scaler)

    def backward(self, loss: Tensor, inputs: list[Any], retain_graph: bool) -> None:
        if self.optimizer.gradient_state.num_steps > 1:
            raise GradtightError(
                f"{self.owner}: Accelerate's own accumulation would swallow its steps. Leave "
                "gradient_accumulation_steps at 1, and pass accumulate=k to the Updater."
            )
        super().backward(loss, inputs, retain_graph)


def scaling_host_of(host: Host) -> Host | None:
    """For an optimizer that was handed over without its framework's wrapper, and so would train with no loss scale."""
    kinds = [getattr(sys.modules[module], name) for module, name in _WRAPPERS if module in sys.modules]
    if type(host) is not Host or host.scaler is not None or not kinds:
        return None
    for wrapper in instances_of(*kinds):
        inner = vars(wrapper).get("_optimizer", vars(wrapper).get("optimizer"))
        if inner is host.optimizer and _is_training(wrapper) and (found := host_of(wrapper, host.owner)).borrows_scaler:
            return found
    return None


def _is_training(wrapper: Any) -> bool:
    """A Lightning Trainer that has finished may linger with its wrappers."""
    module = getattr(vars(wrapper).get("_strategy"), "lightning_module", None)
    return module is None or (module._trainer is not None and module._trainer.state.status == "running")


def host_of(optimizer: Any, owner: str) -> Host:
    for kind in type(optimizer).__mro__:
        match kind.__name__:
            case "LightningOptimizer":
                return LightningHost(optimizer, owner)
            case "_FabricOptimizer":
                return FabricHost(optimizer, owner, sys.modules[kind.__module__])
            case "AcceleratedOptimizer":
                return AccelerateHost(optimizer, owner)
    return Host(optimizer, owner)
