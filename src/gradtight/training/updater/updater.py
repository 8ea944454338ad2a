"""One optimizer, stepping on the losses that it is handed and on nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from gradtight._torch.pytree import map_tensors
from gradtight.errors import GradtightError
from gradtight.training import options
from gradtight.training.autograd.backward import explain
from gradtight.training.autograd.graph import Graph
from gradtight.training.updater.adapters import host_of
from gradtight.training.updater.core import Core, Interval, Update
from gradtight.training.updater.health import NonFinite
from gradtight.training.updater.loss import AnyLoss
from gradtight.training.updater.stepper import Stepper

STATE_FORMAT = 2  # format 1 lacks the window's pools and a framework's scaler, and is read as having neither


class Updater:
    """Steps `optimizer` on the derivative, by its own parameters, of the losses handed to `minimize`.

    `updater.minimize(loss)` equals this, whatever other code does to `.grad`:

        for parameter, grad in zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True)):
            parameter.grad = grad
        clip_grad_norm_(parameters, clip_norm)
        optimizer.step()
        scheduler.step()

    Args:
        name: what messages and logs call it.
        accumulate: step on the weighted mean of this many calls.
        clip_norm, clip_value: limits on the unscaled, reduced gradient, applied in that order.
        scheduler_interval: move the scheduler after each "update", each "batch" (call), or by `step_scheduler`,
            which `Engine.fit` calls after each "epoch", or after each validation for "plateau".
        scaler: a GradScaler for this Updater alone. Inside a framework that scales, leave it out.
        nonfinite: on a NaN or Inf gradient "skip" with a warning, "raise", or "ignore" and never wait for the device.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        *,
        name: str | None = None,
        accumulate: int = 1,
        clip_norm: float | None = None,
        clip_value: float | None = None,
        scheduler: Any = None,
        scheduler_interval: Interval = "update",
        scaler: GradScaler | None = None,
        nonfinite: NonFinite = "skip",
    ) -> None:
        owner = f"Updater({type(optimizer).__name__})" if name is None else f"Updater {name!r}"
        if not hasattr(optimizer, "param_groups"):
            raise GradtightError(f"An Updater takes one optimizer, and was given a {type(optimizer).__name__}.")
        options.check_count(owner, "accumulate", accumulate)
        options.check_limit(owner, "clip_norm", clip_norm)
        options.check_limit(owner, "clip_value", clip_value)
        options.check_choice(owner, "scheduler_interval", scheduler_interval, Interval)
        options.check_choice(owner, "nonfinite", nonfinite, NonFinite)
        options.check_scheduler(owner, scheduler, scheduler_interval, optimizer)
        host = host_of(optimizer, owner)
        if scaler is not None:
            host.adopt(scaler)
        self.name, self.clip_norm, self.clip_value, self.nonfinite = name, clip_norm, clip_value, nonfinite
        self._core = Core(Stepper(host, clip_norm, clip_value, nonfinite), accumulate, scheduler, scheduler_interval)
        if self._core.needs_closure and (accumulate > 1 or clip_norm or clip_value):
            raise GradtightError(
                f"{owner} evaluates its loss anew at each trial point, which rules out accumulate and clipping. "
                "Leave them out; Engine(microbatches=k) saves the memory instead."
            )

    @property
    def optimizer(self) -> Any:
        return self._core.host.optimizer

    @property
    def inner_optimizer(self) -> Any:
        return self._core.host.inner

    @property
    def updates(self) -> int:
        return self._core.updates

    @property
    def scaler(self) -> GradScaler | None:
        """The scaler in use: this Updater's own, or its framework's."""
        return self._core.host.scaler

    @property
    def scheduler(self) -> Any:
        return self._core.scheduler

    @property
    def scheduler_interval(self) -> Interval:
        return self._core.interval

    @property
    def accumulate(self) -> int:
        return self._core.accumulate

    def parameters(self) -> list[Tensor]:
        return self._core.parameters()

    def minimize(
        self, loss: AnyLoss | None, *, weight: float | Tensor | None = None, retain_graph: bool = False
    ) -> Update:
        """Take the gradient of a tensor, a dict of terms or a `Loss`, and step if that fills the window.

        `weight` is this loss's share in the mean over the window and over the ranks, such as its number of samples.
        Without it losses count equally, but for a masked mean, which counts by its number of elements.
        A loss of None skips the call, on all ranks if on one. Only the part of the graph that leads to this Updater's
        parameters is run and freed.
        """
        share = None if weight is None else options.checked_weight(self._core.owner, weight)
        return self._core.minimize(loss, share, retain_graph)

    def flush(self) -> Update:
        """Step on a window that is only partly filled. With an empty one, do nothing."""
        self._core.refresh_layout()
        return self._core.step()

    def grad(self, outputs: Tensor | Sequence[Tensor], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """`torch.autograd.grad`, computed under the loss scale and returned without it: for penalties in fp16."""
        host, outputs = self._core.host, [outputs] if isinstance(outputs, Tensor) else outputs
        scale = host.scale(outputs[0].device)
        scaled = outputs if scale is None else [output * scale for output in outputs]
        try:
            with host.differentiating():
                grads = torch.autograd.grad(scaled, inputs, *args, **kwargs)
        except RuntimeError as error:
            if explained := explain(error, Graph(outputs), host.owner):
                raise explained from error
            raise
        return grads if scale is None else map_tensors(lambda grad: grad * scale.reciprocal(), grads)

    def step_scheduler(self, metric: float | None = None) -> None:
        """Move the scheduler once. Without `Engine.fit`, call it yourself for "epoch" and "plateau"."""
        self._core.step_scheduler(*(() if metric is None else (metric,)))

    def state_dict(self) -> dict[str, Any]:
        """The optimizer, the scheduler, the scaler, and this rank's open window."""
        core = self._core
        return {
            "format": STATE_FORMAT,
            "optimizer": core.host.inner.state_dict(),
            **{name: None if part is None else part.state_dict() for name, part in self._helpers().items()},
            "framework_scaler": self.scaler.state_dict() if self.scaler and core.host.borrows_scaler else None,
            "accumulate": self.accumulate,
            "updates": core.updates,
            "skips": core.stepper.health.skips,
            "window": core.window.state_dict(self.parameters()),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        core = self._core
        if state.get("format") not in (1, STATE_FORMAT):
            raise GradtightError(
                f"{core.owner} reads state of format 1 or {STATE_FORMAT}, and this has {state.get('format')!r}. "
                "It is from a newer gradtight, or not from Updater.state_dict()."
            )
        if state["window"]["calls"] and state["accumulate"] != self.accumulate:
            raise GradtightError(
                f"{core.owner} has accumulate={self.accumulate}, and the saved state is in the middle of a window of "
                f"{state['accumulate']}. Load it with that, and flush() before changing."
            )
        for name, part in self._helpers().items():
            if (part is None) != (state[name] is None):
                here, there = ("no", "one") if part is None else ("a", "none")
                raise GradtightError(
                    f"{core.owner} has {here} {name}, and the saved state has {there}. Make it as it was made then."
                )
        core.host.inner.load_state_dict(state["optimizer"])
        for name, part in self._helpers().items():
            if part is not None:
                part.load_state_dict(state[name])
        if self.scaler and core.host.borrows_scaler and state.get("framework_scaler"):
            self.scaler.load_state_dict(state["framework_scaler"])
        core.updates, core.stepper.health.skips = state["updates"], state["skips"]
        core.window.load_state_dict(state["window"], self.parameters())

    def _helpers(self) -> dict[str, Any]:
        return {
            "scheduler": self.scheduler,
            "scaler": None if self._core.host.borrows_scaler else self.scaler,
        }


def minimize(losses: Mapping[Updater, AnyLoss | None], *, retain_graph: bool = False) -> dict[Updater, Update]:
    """Simultaneous play: take every Updater's gradient at the same weights, then let them all step.

    The losses may share a graph.
    """
    if not isinstance(losses, Mapping) or not all(isinstance(updater, Updater) for updater in losses):
        raise GradtightError(
            "gt.minimize takes a dict from Updaters to their losses: gt.minimize({d: d_loss, g: g_loss})."
        )
    paths = [updater._core.nodes_run_by(loss) for updater, loss in losses.items()]
    tallies = {
        updater: updater._core.tally_of(loss, retain_graph or any(paths[index] & later for later in paths[index + 1 :]))
        for index, (updater, loss) in enumerate(losses.items())
    }
    added = {updater: updater._core.add_to_window(tally, 1) for updater, tally in tallies.items()}
    return {updater: updater._core.end_call(was_added) for updater, was_added in added.items()}
