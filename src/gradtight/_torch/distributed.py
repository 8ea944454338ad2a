"""What DDP and process groups have no public way to."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from gradtight._torch.check import guarded
from gradtight._torch.patching import Patch


@guarded
def timeout_of(group: Any) -> timedelta | None:
    """The time limit that the program gave a process group. None if its back end keeps none, as MPI's does."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", None)


@guarded
def on_default_group(joined: Callable[[Any], object]) -> Patch:
    """A patch that tells of each new default group. Every alias of `init_process_group` and a device mesh end here."""
    update = distributed.distributed_c10d._update_default_pg

    def _update_default_pg(group: Any) -> None:
        update(group)
        if group is not None:
            joined(group)

    return Patch(distributed.distributed_c10d, "_update_default_pg", _update_default_pg)


@guarded
def disarm(wrapper: DistributedDataParallel) -> None:
    """Keep DDP from reducing in the next backward. `no_sync` cannot: it is read at the forward."""
    wrapper.reducer._reset_state()


@guarded
def buckets_for_comm_hook(wrapper: DistributedDataParallel) -> list[Any]:
    """Empty copies of DDP's buckets, or none if it has no communication hook."""
    return list(wrapper.reducer._get_zeros_like_grad_buckets()) if wrapper._comm_hooks else []


@guarded
def run_comm_hook(wrapper: DistributedDataParallel, bucket: Any) -> None:
    """Reduce a bucket in place, outside a backward."""
    result = wrapper.reducer._run_comm_hook(bucket).wait()
    bucket.buffer().copy_(result[0] if isinstance(result, list) else result)
