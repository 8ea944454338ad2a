"""Seeing through DDP, FSDP2, torch.compile and activation checkpointing."""

import re
import sys
from collections.abc import Iterable, Mapping
from typing import TypeVar

from torch import nn
from torch.nn.parallel import DistributedDataParallel

T = TypeVar("T")

# The attributes in which torch.compile and checkpoint_wrapper keep the real module; torch has no accessor.
_INNER = {"_orig_mod", "_checkpoint_wrapped_module"}
_WRAPPERS = re.compile(r"(?<=\.)(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def submodules(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The modules and all that they hold, each once."""
    return list({id(inner): inner for module in modules for inner in module.modules()}.values())


def unwrapped(module: nn.Module) -> nn.Module:
    """Without the DDP or torch.compile wrappers round it."""
    if isinstance(module, DistributedDataParallel):
        return unwrapped(module.module)
    children = dict(module.named_children())
    return unwrapped(children["_orig_mod"]) if "_orig_mod" in children else module


def plain_names(module: nn.Module, named: Mapping[str, T]) -> dict[str, T]:
    """Things named by their place in `module`, under the names that they would have without wrappers."""
    replicated = {
        (*filter(None, path.split(".")), "module")
        for path, inner in module.named_modules()
        if isinstance(inner, DistributedDataParallel | nn.DataParallel)
    }

    def plain(parts: list[str]) -> str:
        return ".".join(
            part for i, part in enumerate(parts) if part not in _INNER and (*parts[:i], part) not in replicated
        )

    return {plain(name.split(".")): value for name, value in named.items()}


def without_wrappers(path: str) -> str:
    """The same for a dotted path alone, in which anything called `module` is taken for DDP's."""
    return _WRAPPERS.sub("", path)


def reshard(modules: Iterable[nn.Module]) -> None:
    """Drop the gathered weights that FSDP2 keeps after a forward without a backward."""
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:  # slow to import, and then unused
        return
    for module in submodules(modules):
        if isinstance(module, fsdp.FSDPModule):
            module.reshard()


def buffer_broadcasts(modules: Iterable[nn.Module]) -> list[bool]:
    """Whether each DDP's next forward will broadcast buffers, which depends on the kind of its last one."""
    return [wrapper.require_forward_param_sync for wrapper in _ddp_wrappers(modules)]


def set_buffer_broadcasts(modules: Iterable[nn.Module], flags: list[bool]) -> None:
    for wrapper, flag in zip(_ddp_wrappers(modules), flags, strict=False):
        wrapper.require_forward_param_sync = flag


def _ddp_wrappers(modules: Iterable[nn.Module]) -> list[DistributedDataParallel]:
    return [module for module in submodules(modules) if isinstance(module, DistributedDataParallel)]


def is_shard(parameter: object) -> bool:
    """A DTensor, or a parameter of the first FSDP, which marks its shards only by these attributes."""
    return any(hasattr(parameter, name) for name in ("placements", "_fsdp_flattened", "_is_flat_param"))
