"""The DDP and FSDP2 wrappers of this process."""

import gc

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradtight.training.discovery import instances_of
from gradtight.training.distributed.fsdp import Sharded, is_sharded

Holder = DistributedDataParallel | Sharded

_FROZEN_BY_PYTHON = 10_000  # Python 3.12 starts with a few hundred frozen objects; importing torch makes 100,000s


class Wrappers:
    """`replicated` are the DDP wrappers, `sharded` the outermost FSDP2 modules, and `flattened` FSDP1's."""

    def __init__(self) -> None:
        self.replicated: list[DistributedDataParallel] = []
        self.sharded: list[Sharded] = []
        self.flattened: list[nn.Module] = []
        if dist.is_available() and dist.is_initialized():
            self._find()

    def holders(self) -> list[Holder]:
        return [*self.replicated, *self.sharded]

    def communicating(self) -> list[nn.Module]:
        """Those whose forward waits for the other ranks."""
        with_buffers = [each for each in self.replicated if next(each.buffers(), None) is not None]
        return [*with_buffers, *(each.root for each in self.sharded)]

    def _find(self) -> None:
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # slow to import

        is_frozen = gc.get_freeze_count() > _FROZEN_BY_PYTHON  # gc.freeze() hides objects from the search
        if is_frozen:
            gc.unfreeze()
        modules = instances_of(DistributedDataParallel, FSDPModule, FullyShardedDataParallel)
        if is_frozen:
            gc.freeze()
        self.replicated = [
            each for each in modules if isinstance(each, DistributedDataParallel) and "reducer" in vars(each)
        ]
        self.flattened = [each for each in modules if isinstance(each, FullyShardedDataParallel)]
        sharded = list(filter(is_sharded, modules))
        inner = {each for module in sharded for each in module.modules() if each is not module}
        self.sharded = [Sharded(module) for module in sharded if module not in inner]
