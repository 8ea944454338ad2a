"""One process or many under torchrun: the device, the process group and DDP."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradtight import GradtightError


@contextmanager
def joined(cpu: bool) -> Iterator[torch.device]:
    """This process's device, with the process group alive if torchrun started the process."""
    device = choose_device(cpu)
    if not dist.is_torchelastic_launched():
        yield device
        return
    dist.init_process_group(dist.get_default_backend_for_device(device))
    yield device
    # Not after an error: shutting down can wait for ranks that are waiting for this one.
    dist.destroy_process_group()


def choose_device(cpu: bool) -> torch.device:
    accelerator = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if index >= count:
        raise GradtightError(f"there are more processes than devices ({count}): start fewer, or pass --cpu.")
    if count > 1:
        torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def replicate(network: nn.Module) -> nn.Module:
    """The network in a DDP of its own, if there are replicas."""
    if not dist.is_initialized():
        return network
    # A broadcast at each forward would overwrite buffers that an earlier forward's backward still needs.
    with warnings.catch_warnings():
        # Torch 2.13 prefers `forward_sync_buffers`, which older versions lack.
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")
        return DistributedDataParallel(network, broadcast_buffers=False)
