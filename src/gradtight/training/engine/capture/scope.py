"""What of an Engine a graph depends on, and what about an Engine rules capture out."""

from collections.abc import Sequence
from typing import Any

import torch

from gradtight._torch.modules import GLOBAL_MODULE_HOOKS
from gradtight._torch.optim import GLOBAL_STEP_HOOKS, SCALER_SETTINGS, step_hooks
from gradtight.training.autograd.steps import watch_plain_optimizers
from gradtight.training.engine.callbacks import Callback
from gradtight.training.engine.capture.device import CudaDevice
from gradtight.training.engine.capture.guard import Guard
from gradtight.training.engine.capture.obstacles import Obstacle, first_line
from gradtight.training.engine.ema import EMA
from gradtight.training.engine.phase import Phase
from gradtight.training.updater.updater import Updater

_INSIDE_A_PHASE = ("after_backward", "before_step", "after_step", "before_clear")


def guard_for(engine: Any, device: CudaDevice) -> Guard:
    """Raises an Obstacle for an Engine that cannot be captured as it is now."""
    guard = Guard(device)
    guard.watch_entries(vars(engine), ["forward", "split", "precision", "microbatches"])
    for phase in engine.phases:
        guard.watch_entries(vars(phase), ["loss", "forward", "precision"])
        guard.watch_entries(vars(phase), ["when", "updater"], follow=False)
    for updater in engine.updaters.values():
        _watch_updater(guard, updater)
    for callback in engine.callbacks:
        _watch_callback(guard, callback)
    for hooks in GLOBAL_MODULE_HOOKS:
        guard.watch(hooks, "the global module hooks")
    guard.settle()
    _refuse_entangled_conditions(engine.phases, guard, device)
    return guard


def refuse_step_hooks() -> None:
    ours = watch_plain_optimizers()
    for hooks in GLOBAL_STEP_HOOKS:
        for key, hook in hooks.items():
            if key != ours:
                cause = "is watched by a hook on all optimizers, as under the audit or the recorder"
                is_ours = getattr(hook, "__module__", "").startswith("gradtight.")
                raise Obstacle(cause, "A graph would hide it from them.", None if is_ours else first_line(hook))


def _watch_updater(guard: Guard, updater: Updater) -> None:
    optimizer = updater.optimizer
    if updater.parallel.has_wrappers or updater.parallel.group.size > 1:
        raise Obstacle("uses DDP or FSDP2", "Only a single process can be captured.")
    if not type(optimizer).__module__.startswith("torch.optim") or isinstance(optimizer, torch.optim.LBFGS):
        cause = f"uses {type(optimizer).__name__}, whose step may keep state in Python"
        raise Obstacle(cause, "Use an optimizer of torch.optim that needs no closure.", first_line(optimizer.step))
    for hooks in step_hooks(optimizer):
        for hook in hooks.values():
            raise Obstacle("calls a hook of its optimizer", "Do that in a Callback's batch_end.", first_line(hook))
        guard.watch(hooks, "the optimizer's hooks")
    guard.watch_entries(vars(updater), ["accumulate", "clip_norm", "clip_value", "nonfinite"])
    guard.watch_entries(vars(updater), ["scheduler", "scheduler_interval"], follow=False)
    guard.watch_entries(vars(optimizer), ["state"])
    guard.watch_entries(vars(optimizer), ["step"], follow=False)
    guard.watch(updater.parameters(), "a parameter")
    if updater.scaler is not None:
        guard.watch_entries(vars(updater.scaler), SCALER_SETTINGS)


def _watch_callback(guard: Guard, callback: Any) -> None:
    for event in _INSIDE_A_PHASE:
        method = getattr(callback, event)
        if getattr(method, "__func__", None) not in (getattr(Callback, event), getattr(EMA, event)):
            cause = f"calls {type(callback).__name__}.{event} inside a phase"
            raise Obstacle(cause, "Do that in batch_start or batch_end.", first_line(method))
    if isinstance(callback, EMA):
        guard.watch_entries(vars(callback), [name for name in vars(callback) if name not in ("decay", "module")])


def _refuse_entangled_conditions(phases: Sequence[Phase], step: Guard, device: CudaDevice) -> None:
    """`when` is asked before the batch, to choose its graph. So it must not read what an earlier phase may change."""
    for phase in phases[1:]:
        if phase.when is None:
            continue
        reach = Guard(device)
        reach.watch(phase.when, "when")
        reach.settle()
        counts_updates = any((id(vars(each.updater)), "updates") in reach.places for each in phases)
        may_draw = reach.generators or any("rand" in name for name in reach.names)  # and so may a loss, before it
        if reach.tensors or counts_updates or may_draw or not reach.places.isdisjoint(step.places):
            cause = f"asks phase {phase.name!r} a `when` that shares state with the phases"
            raise Obstacle(cause, "Let it depend on the step and on values of its own.", first_line(phase.when))
