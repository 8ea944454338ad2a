"""The DDP and FSDP2 wrappers of this process."""

from weakref import WeakSet

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradtight.training.discovery import instances_of
from gradtight.training.replicas.fsdp import Sharded, is_sharded

_seen: WeakSet[nn.Module] = WeakSet()  # gc.freeze() would hide them from a later search


class Wrappers:
    """`replicated` are the DDP wrappers, `sharded` the outermost FSDP2 modules, and `flattened` FSDP1's."""

    def __init__(self) -> None:
        self.replicated: list[DistributedDataParallel] = []
        self.sharded: list[Sharded] = []
        self.flattened: list[nn.Module] = []
        if dist.is_available() and dist.is_initialized():
            self._find()

    def communicating(self) -> list[nn.Module]:
        """Those whose forward waits for the other ranks."""
        with_buffers = [each for each in self.replicated if next(each.buffers(), None) is not None]
        return [*with_buffers, *(each.root for each in self.sharded)]

    def _find(self) -> None:
        from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel  # slow to import

        _seen.update(instances_of(DistributedDataParallel, FSDPModule, FullyShardedDataParallel))
        modules = list(_seen)
        self.replicated = [
            each for each in modules if isinstance(each, DistributedDataParallel) and "reducer" in vars(each)
        ]
        self.flattened = [each for each in modules if isinstance(each, FullyShardedDataParallel)]
        sharded = list(filter(is_sharded, modules))
        inner = {each for module in sharded for each in module.modules() if each is not module}
        self.sharded = [Sharded(module) for module in sharded if module not in inner]
