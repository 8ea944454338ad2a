"""Whom a backward was meant for, told from structure alone: who steps on it, and what lies upstream of what."""

from statistics import fmean
from typing import NamedTuple

from gradtight.audit.events import Opt
from gradtight.audit.ledger.history import History, Loss, Mix, Opts, Part

# A generator's loss and its discriminator's send gradient through the same scores with opposite signs, so on the
# generator the two cancel by construction. The cosine misses -1 only because the losses weigh the samples differently.
_OPPOSITE = -0.9
_FEWEST_COSINES = 3


class Stray(NamedTuple):
    """Gradient in a step that it was not meant for."""

    meant_for: Opt | None
    """None where the backward was run for an input's gradient."""
    downstream: bool
    """It lands on a network that the loss only passes through."""
    doubtful: bool = False


def stray(history: History, mix: Mix, part: Part, own_part: Part) -> Stray | None:
    """Whether `part` is foreign to a step that also has `own_part`, and whom it was meant for."""
    opt, foreign, own = mix.opt, part.loss, own_part.loss
    if not (foreign and own) or foreign is own or own_part.state != "fresh" or part.state == "stale":
        return None
    # Two losses for two heads of one optimizer do not mix, and a clearing just ahead shows intent.
    if mix.params[part].isdisjoint(mix.params[own_part]) or 2 * foreign.primed[opt] > foreign.count:
        return None
    if part.state == "second-hand":
        return next((Stray(other, False) for other in foreign.used if other is not opt and not own.used[other]), None)
    if foreign.for_input and not own.for_input and foreign.feeds == {opt} and own.on_data:
        return Stray(None, downstream=True)
    return (
        _in_series(history, opt, foreign, own) or _alongside(history, opt, foreign, own) or _opposed(mix, foreign, own)
    )


def _in_series(history: History, opt: Opt, foreign: Loss, own: Loss) -> Stray | None:
    """It lands on a network that it only passes through, or comes from one that the own loss passes through.

    A trunk that two tasks share is neither: it is upstream of both heads, and each loss has one of them.
    """
    readings = [(foreign.feeds, own.feeds)]
    # Where nobody clears, each optimizer steps on everything; then it tells who steps straight after a loss.
    if (first := _at_once(foreign)) and opt in (second := _at_once(own)) and first.isdisjoint(second):
        readings.append((first | {opt}, second))
    for feeds, own_feeds in readings:
        for other in sorted(feeds - own_feeds - {opt}, key=lambda other: other.number):
            if (other, opt) in foreign.order and _is_own_business(own, opt, other, own_feeds - feeds):
                return Stray(other, downstream=True, doubtful=_may_be_shared(history, opt, other, foreign, own))
            if own_feeds <= feeds and _relies_on(own, other) and set(opt.params).isdisjoint(other.params):
                return Stray(other, downstream=False)
    return None


def _may_be_shared(history: History, opt: Opt, other: Opt, foreign: Loss, own: Loss) -> bool:
    """Whether the network downstream may be a decoder that is meant to train on both losses.

    A discriminator shows itself by training on the other network's detached output, and a critic by a loss that is
    its bare score. Where the two optimizers take turns, a loss each, the first's gradient is a leftover in the second,
    unless each network is downstream of the other, as in a cycle.
    """
    its_losses = [loss for loss in history.losses.values() if opt in loss.feeds and other not in loss.feeds]
    if not own.traced or opt in foreign.scores or any(_is_cut_from(loss, other) for loss in its_losses):
        return False
    by_turns = bool(_at_once(foreign)) and opt not in _at_once(foreign)
    return not by_turns or (opt, other) in own.order


def _alongside(history: History, opt: Opt, foreign: Loss, own: Loss) -> Stray | None:
    """Another network's only loss uses the output of this one, which has a loss of its own: a baseline, a teacher."""
    one_forward = own.site in foreign.shares or foreign.site in own.shares
    by_turns = bool(_at_once(foreign)) and opt not in _at_once(foreign)
    if own.feeds != {opt} or not (own.on_data and foreign.walked) or not (one_forward or by_turns):
        return None
    for other in foreign.feeds - {opt}:
        only = all(loss.site is foreign.site for loss in history.losses.values() if other in loss.feeds)
        if only and by_turns and foreign.reached.isdisjoint(opt.params):  # sharded, or inside a checkpoint
            return Stray(other, downstream=True)
        if only and {opt, other} in foreign.meetings and (opt, other) not in foreign.order:
            return Stray(other, downstream=False)
    return None


def _opposed(mix: Mix, foreign: Loss, own: Loss) -> Stray | None:
    """Both losses feed both networks, and cancel in the first: nothing but the gradients tells."""
    if len(mix.cosines) < _FEWEST_COSINES or fmean(mix.cosines) > _OPPOSITE or foreign.feeds != own.feeds:
        return None
    # The judge's loss is the one that runs it on real samples too. The two phases of a contrastive loss cancel as
    # well, but send all their samples through both networks.
    for first, judge in (foreign.on_both & own.order) - own.on_both:
        if first is mix.opt and judge in foreign.feeds:
            return Stray(judge, downstream=False)
    return None


def _at_once(loss: Loss) -> Opts:
    return frozenset(opt for opt, count in loss.used_at_once.items() if 2 * count >= loss.count)


def _is_own_business(own: Loss, opt: Opt, other: Opt, also_fed: Opts) -> bool:
    """The receiver's loss is neither a regulariser, nor a second branch into a shared head."""
    return (own.on_data or _is_cut_from(own, other)) and not any((branch, opt) in own.order for branch in also_fed)


def _relies_on(loss: Loss, opt: Opt) -> bool:
    """It passes through the network, frozen or not, or is weighted by a learned scalar such as a temperature."""
    is_scalar = all(set(param.shape) <= {1} for param in opt.params)
    return loss.passes_through(opt) or (is_scalar and _is_cut_from(loss, opt))


def _is_cut_from(loss: Loss, opt: Opt) -> bool:
    return any(not params.isdisjoint(opt.params) for params in loss.cuts.values())
