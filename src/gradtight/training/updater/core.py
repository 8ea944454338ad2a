"""The life of an Updater's window, which `Updater.minimize`, `gt.minimize` and the Engine each drive."""

import inspect
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from gradtight.errors import GradtightError
from gradtight.training.autograd.backward import Gradients
from gradtight.training.autograd.graph import Graph, Node
from gradtight.training.autograd.steps import note_driven
from gradtight.training.distributed.parallel_plan import ParallelPlan
from gradtight.training.distributed.wrappers import Wrappers
from gradtight.training.gradients import multiply
from gradtight.training.updater.accumulation_buffer import Window
from gradtight.training.updater.accumulator import Lone, Tally
from gradtight.training.updater.adapters import scaling_host_of
from gradtight.training.updater.figures import Figures
from gradtight.training.updater.loss import AnyLoss, unpacked
from gradtight.training.updater.pools import settle
from gradtight.training.updater.stepper import Notify, Showing, Stepper
from gradtight.training.updater.strays import UPDATES_BETWEEN_LOOKS, Strays

Interval = Literal["update", "batch", "epoch", "plateau"]


@dataclass(slots=True)
class Update:
    """What one call did. Tensors are detached, on their device, and this rank's own.

    While a window fills, `stepped` and `skipped` are both False and `grad_norm`, taken before clipping, is None.
    """

    stepped: bool
    skipped: bool
    loss: Tensor
    terms: dict[str, Tensor]
    metrics: dict[str, Tensor]
    grad_norm: Tensor | None


class Core:
    layout: ParallelPlan  # from the first refresh_layout on

    def __init__(self, stepper: Stepper, accumulate: int, scheduler: Any, interval: Interval) -> None:
        self.stepper, self.host, self.owner = stepper, stepper.host, stepper.host.owner
        self.accumulate, self.scheduler, self.interval = accumulate, scheduler, interval
        self.window = Window()
        self.updates = 0
        closure = inspect.signature(self.host.inner.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is inspect.Parameter.empty
        self._figures: Figures | None = None
        self._begin_watching()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("layout", "_strays")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy has other parameters, and may be in another process."""
        vars(self).update(state)
        self._begin_watching()

    def _begin_watching(self) -> None:
        self._listed: list[int] = []
        self._strays = Strays(self.owner)
        note_driven(self.host.inner)
        self.stepper.begin_record(self.parameters())
        Wrappers()  # already now, for FSDP2's modules must be watched from their first forward on

    @property
    def closes_window(self) -> bool:
        """Whether the next call will try a step."""
        return self.window.calls + 1 >= self.accumulate

    def parameters(self) -> list[Tensor]:
        return list(dict.fromkeys(each for group in self.host.inner.param_groups for each in group["params"]))

    def refresh_layout(self, wrappers: Wrappers | None = None) -> ParallelPlan:
        """Worked out at first use, when the networks are sure to be wrapped, and again if parameters are added."""
        listed = [id(each) for group in self.host.inner.param_groups for each in group["params"]]
        if listed != self._listed:
            if not self._listed and (host := scaling_host_of(self.host)):
                self.host = self.stepper.host = host
            self.layout, self._listed = ParallelPlan(self.parameters(), self.owner, wrappers or Wrappers()), listed
            self.stepper.fit_to(self.layout)
            if wrappers is None:
                self.layout.join_wrapped_ranks()
        return self.layout

    def tally(self, weight: float | None = None, *, is_sized: bool = True) -> Tally:
        return Tally(self.host, self.layout, self.accumulate, weight, is_first=not self.updates, is_sized=is_sized)

    def lone(self) -> Lone | None:
        """In place of a tally, where one loss makes a step and nothing is reduced."""
        if self.accumulate > 1 or self.layout.has_wrappers or self.needs_closure or not torch.is_grad_enabled():
            return None
        return Lone(self.host, self.layout)

    def minimize(self, loss: AnyLoss | None, weight: float | None, retain_graph: bool) -> Update:
        self.refresh_layout()
        share = 1 if weight is None else weight
        if loss is None or not share or self.interval == "batch" or (lone := self.lone()) is None:
            return self.end_call(self.add_to_window(self.tally_of(loss, retain_graph, weight), share))
        lone.add(loss, retain_graph=retain_graph)
        return self.step_on(lone.grads, lone.figures)

    def tally_of(self, loss: AnyLoss | None, retain_graph: bool, weight: float | None = None) -> Tally | None:
        if self.needs_closure:
            raise GradtightError(
                f"{self.owner} evaluates its loss several times a step, and a tensor cannot be evaluated again. "
                "Put it in a gt.Phase of a gt.Engine."
            )
        group = self.refresh_layout().group
        if (group.size > 1 and any(group.all_gather(loss is None))) or loss is None:
            return None
        tally = self.tally(weight, is_sized=False)
        tally.add(loss, retain_graph=retain_graph)
        return tally

    def nodes_run_by(self, loss: AnyLoss | None) -> set[Node]:
        terms = [] if loss is None else unpacked(loss, self.owner)[0].values()
        return Graph(terms).nodes_toward(self.refresh_layout().leaves())

    def add_to_window(self, tally: Tally | None, share: float, *, weighted: bool = True) -> bool:
        """`share` weighs this rank against the others and, if `weighted`, this call against the window's others."""
        if tally is None:
            return False
        grads, pools, mean_share = tally.gathered(share)
        if self.window.calls >= self.accumulate:  # an exception came between the last call and its step
            self.window = Window()
        weight = mean_share if weighted and self.accumulate > 1 else float(mean_share > 0)
        for pool in pools.values():
            pool.counts = pool.counts.scaled(weight)
        self.window.add(multiply(grads, weight), pools, weight, self._scale() if self.host.borrows_scaler else None)
        self._figures = tally.figures()
        return True

    def end_call(self, was_added: bool) -> Update:
        """The rest of a call that no Engine is behind."""
        update = self.step_if_full() if was_added else Update(False, True, *_no_figures(), None)
        if self.interval == "batch" and not update.skipped:
            self.step_scheduler()
        self.stepper.mend_buffers(update.loss)
        return update

    def step_if_full(self, notify: Notify | None = None, *closure: Callable[[], Any]) -> Update:
        if notify:
            with Showing(self.layout.parameters, {} if self.layout.is_sharded else self.window.so_far()):
                notify("after_backward")
        if self.window.calls < self.accumulate:
            return Update(False, False, *(self._figures or _no_figures()), None)
        return self.step(notify, *closure)

    def step(self, notify: Notify | None = None, *closure: Callable[[], Any]) -> Update:
        window, self.window = self.window, Window()
        figures, self._figures = self._figures or _no_figures(), None
        layout = self.layout
        if self.host.borrows_scaler:
            window.rescale(self._scale())
        grads = settle(window.grads, window.pools, window.weight, layout.group, self.owner)
        if not window.weight or not (grads := layout.reduce(grads) if layout.has_wrappers else grads):
            return Update(False, window.calls > 0, *figures, None)
        if window.weight != self.accumulate:  # each call's loss was divided by `accumulate`
            multiply(grads, self.accumulate / window.weight)
        return self.step_on(grads, figures, notify, *closure)

    def step_on(
        self, grads: Gradients, figures: Figures, notify: Notify | None = None, *closure: Callable[[], Any]
    ) -> Update:
        stepped, norm = self.stepper.step(self.layout, grads, notify, *closure)
        self.updates += stepped
        if not self.updates % UPDATES_BETWEEN_LOOKS and stepped:
            self._strays.look(self.layout.parameters)
        if stepped and self.scheduler is not None and self.interval == "update":
            self.step_scheduler()
        return Update(stepped, not stepped, *figures, norm)

    def step_scheduler(self, *metric: float) -> None:
        if self.scheduler is None:
            return
        if self.updates:
            self.scheduler.step(*metric)
            return
        with warnings.catch_warnings():  # the first window is still filling, which torch takes for a mistake
            warnings.filterwarnings("ignore", r"Detected call of `lr_scheduler\.step\(\)` before")
            self.scheduler.step(*metric)

    def _scale(self) -> Tensor | None:
        return self.host.scale(self.layout.parameters[0].device)


def _no_figures() -> Figures:
    return Figures(torch.tensor(math.nan), {}, {})
