"""Averaging gradients over DDP's replicas once, when an Updater is about to step.

Left alone, DDP reduces in whichever backward follows a forward, and leaves out a bucket that has an unreached
parameter. So its reducer is disarmed for each of our backwards, and this runs in its place.
"""

from torch.nn.parallel import DistributedDataParallel

from gradtight._torch.distributed import buckets_for_comm_hook, run_comm_hook
from gradtight.training.autograd.backward import Gradients
from gradtight.training.distributed.rank_group import RankGroup


def average(grads: Gradients, wrapper: DistributedDataParallel) -> None:
    """Average in place, through the wrapper's communication hook if it has one. All ranks have the same keys."""
    left = dict(grads)
    if not any(grad.is_sparse for grad in grads.values()):
        for bucket in buckets_for_comm_hook(wrapper):
            views = zip(bucket.parameters(), bucket.gradients(), strict=True)
            pairs = [(left.pop(parameter), view) for parameter, view in views if parameter in left]
            if not pairs:
                continue
            for grad, view in pairs:
                view.copy_(grad)
            run_comm_hook(wrapper, bucket)
            for grad, view in pairs:
                grad.copy_(view)
    RankGroup(wrapper.process_group).average(list(left.values()))
