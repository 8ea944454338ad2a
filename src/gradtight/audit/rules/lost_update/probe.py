"""A sample of the weights before and after a step."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import LBFGS, Optimizer

from gradtight._torch.pytree import tensors_near_top
from gradtight.audit.observer.probe import LiveStep, Observed, Probe
from gradtight.audit.observer.registry import Leaf, Owner
from gradtight.audit.rules.lost_update import FEWEST_LOOKS, Moves, StuckMoment, Updates
from gradtight.probe.steps import groups_of, rate_of
from gradtight.probe.values import dense

# Enough to give a share to a few percent, whatever the size of the model.
_MOST_TENSORS, _MOST_VALUES = 24, 256
# Rounding takes most of a warm-up's first steps and of a decay's last. Only rates this near the highest are judged.
_RATE_RANGE = 1.5
# A step of twice the rate cannot move a value whose spacing is this many times the rate.
_COARSE = 8
# The keys of the state that a step follows, and that it divides by.
_MOMENTA, _SECOND_MOMENTS = ("exp_avg", "momentum_buffer"), ("exp_avg_sq", "square_avg")
_HALF = (torch.bfloat16, torch.float16)


class _Before(NamedTuple):
    leaf: Leaf
    group: dict[str, Any]
    weights: Tensor
    gradient: Tensor
    second_moment: Tensor | None


@dataclass
class _Watch:
    updates: Updates
    traced_backwards: int = 0
    peak: float = 0.0
    looks: int = 0
    """Since the rate last rose."""
    before: list[_Before] = field(default_factory=list)


class UpdateProbe(Probe):
    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._watches: WeakKeyDictionary[Owner, _Watch] = WeakKeyDictionary()

    def step_ready(self, step: LiveStep) -> None:
        optimizer = step.call.optimizer
        # L-BFGS rightly stands still once it has converged.
        if step.call.skipped or step.call.rounds > 1 or not step.leaves or isinstance(optimizer, LBFGS):
            return
        if step.owner not in self._watches:
            from_torch = type(optimizer).__module__.startswith("torch.optim.")
            self._watches[step.owner] = _Watch(Updates(step.owner.opt, step.call.site, from_torch))
            self.observed.emit(self._watches[step.owner].updates)
        watch = self._watches[step.owner]
        watch.before = []
        if leaves := self._choose(step, watch):
            groups = {id(weight): group for group in groups_of(optimizer) for weight in group["params"]}
            for leaf in leaves:
                weight, gradient, group = leaf.tensor(), leaf.gradient(), groups.get(id(leaf.tensor()))
                if group and rate_of(group) != 0 and weight.is_floating_point() and gradient.layout is torch.strided:
                    second = _state(optimizer, weight, _SECOND_MOMENTS) if weight.dtype in _HALF else None
                    sampled = _pick(gradient).abs() / step.call.grad_scale
                    watch.before.append(_Before(leaf, group, _pick(weight), sampled, second))

    def step_end(self, step: LiveStep) -> None:
        watch = self._watches.get(step.owner)
        if watch and watch.before:
            watch.looks += 1
            watch.updates.site = step.call.site
            while watch.before:
                _compare(watch.before.pop(), step.call.optimizer, watch.updates)

    def _choose(self, step: LiveStep, watch: _Watch) -> list[Leaf]:
        """Those to look at in this step."""
        updates, traced_backwards = watch.updates, self.observed.sampling.traced_backwards
        traced, watch.traced_backwards = watch.traced_backwards != traced_backwards, traced_backwards
        # An odd stride takes weights and biases by turns.
        leaves = step.leaves[:: len(step.leaves) // _MOST_TENSORS | 1]
        if not updates.from_torch:
            # It may move only every so many steps, so a tensor that stands still is followed until it moves.
            return leaves if traced else [leaf for leaf in leaves if updates.is_standing(leaf.param)]
        groups = groups_of(step.call.optimizer)
        if not traced and isinstance(groups[0].get("lr"), Tensor):
            return []
        rate = max(rate_of(group) or 0.0 for group in groups)
        if rate > _RATE_RANGE * watch.peak:
            watch.peak, watch.looks = rate, 0
            updates.moves.clear()
            updates.warming_up = rate * _RATE_RANGE < max(rate_of(group, "initial_lr") or 0.0 for group in groups)
        if watch.looks < FEWEST_LOOKS:
            return leaves
        judged = traced and rate * _RATE_RANGE >= watch.peak
        return [leaf for leaf in leaves if leaf.tensor().dtype in _HALF] if judged else []


def _compare(before: _Before, optimizer: Optimizer, updates: Updates) -> None:
    weight = before.leaf.tensor()
    after = _pick(weight)
    if after.shape != before.gradient.shape or not 0 < before.gradient.sum() < torch.inf:
        return
    moves = updates.moves.setdefault(before.leaf.param, Moves(str(weight.dtype).removeprefix("torch.")))
    moves.looks += 1
    if updates.from_torch:
        # Up to a factor, what the step would have been without rounding.
        momentum, second = _state(optimizer, weight, _MOMENTA), _state(optimizer, weight, _SECOND_MOMENTS)
        meant = before.gradient if momentum is None else momentum.abs()
        if second is not None:
            meant = (meant / second.sqrt()).nan_to_num(0, 0, 0)
        moves.meant += meant.mean().item()
        moves.lost += (meant * (after == before.weights)).mean().item()
    else:
        _note_standing(before, after, optimizer, updates)
    if before.second_moment is not None:
        _compare_moment(before, optimizer, updates)


def _note_standing(before: _Before, after: Tensor, optimizer: Optimizer, updates: Updates) -> None:
    """For an optimizer whose formula is not known."""
    weight, moves, rate = before.leaf.tensor(), updates.moves[before.leaf.param], rate_of(before.group) or 1.0
    still, spacing = after == before.weights, _spacing(after, weight.dtype)
    updates.moved += (after - before.weights).abs().sum().item()
    updates.pushed += rate * before.gradient.sum().item()
    # Where most values are too coarse for the rate, it says little that the few small ones move.
    coarse = spacing > _COARSE * rate
    judged = coarse if weight.dtype in _HALF and coarse.double().mean() >= 1 / 2 else torch.ones_like(coarse)
    if not still[judged].all() or (weight.dtype in _HALF and _keeps_remainder(optimizer, weight)):
        moves.longest_pause = max(moves.longest_pause, moves.standing)
        moves.standing, moves.due = 0, 0.0
        return
    # The step is taken to be SGD's, times what the other values show, and never more than Adam's.
    size = (before.gradient * max(1.0, updates.moved / updates.pushed)).clamp(max=1)
    if any(key in optimizer.state.get(weight, ()) for key in _SECOND_MOMENTS):
        size = before.gradient.sign()
    moves.standing += 1
    moves.due += (rate * size / spacing)[judged].clamp(max=1).sum().item()
    moves.share = judged.double().mean().item()
    moves.uniform = bool(after.abs().min() == after.abs().max())


def _compare_moment(before: _Before, optimizer: Optimizer, updates: Updates) -> None:
    weight, group = before.leaf.tensor(), before.group
    moment = next(optimizer.state[weight][key] for key in _SECOND_MOMENTS if key in optimizer.state[weight])
    decay = float(group["betas"][1] if "betas" in group else group.get("alpha", 0))
    # A change of less than a quarter of eps is under half the spacing at any value.
    if moment.dtype in _HALF and 1 - decay < torch.finfo(moment.dtype).eps / 4:
        updates.moment = StuckMoment(decay, str(moment.dtype).removeprefix("torch."))
        updates.moment_fell |= bool((_pick(moment) < before.second_moment).any())


def _keeps_remainder(optimizer: Optimizer, weight: Tensor) -> bool:
    """It has a finer copy of the weight, or what rounding left over, or tensors outside its state that may be so."""
    rest = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "defaults")]
    if tensors_near_top(rest, depth=3):
        return True
    weights = _pick(weight)
    spacing = _spacing(weights, weight.dtype)
    for key in optimizer.state.get(weight, {}).keys() - {*_MOMENTA, *_SECOND_MOMENTS}:
        values = _state(optimizer, weight, (key,))
        if values is not None and (torch.minimum(values.abs(), (values - weights).abs()) <= spacing).all():
            return True
    return False


def _spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    return (values.abs() * torch.finfo(dtype).eps).clamp(min=torch.finfo(dtype).tiny)


def _state(optimizer: Optimizer, weight: Tensor, keys: tuple[str, ...]) -> Tensor | None:
    """A sample of the first of these that has a value for each element of the weight."""
    state = optimizer.state.get(weight, {})
    found = (state[key] for key in keys if key in state)
    return next((_pick(each) for each in found if isinstance(each, Tensor) and each.shape == weight.shape), None)


def _pick(tensor: Tensor) -> Tensor:
    flat = dense(tensor).reshape(-1)
    return flat[:: len(flat) // _MOST_VALUES | 1].to("cpu", copy=True).double()
