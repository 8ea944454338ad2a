"""The dicts in which a module keeps its own members.

The public iterators build names and remove duplicates, which is too slow for every step. They also leave out
empty slots, and cannot be written to.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from gradtight._torch.check import alias, getter

own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = getter("torch.nn.Module()._parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = getter("torch.nn.Module()._buffers")
own_children: Callable[[nn.Module], dict[str, nn.Module | None]] = getter("torch.nn.Module()._modules")
# The names of the buffers that `state_dict` leaves out.
non_persistent_buffers: Callable[[nn.Module], set[str]] = getter("torch.nn.Module()._non_persistent_buffers_set")

# torch can register a hook, but cannot list those that are there.
forward_pre_hooks: Callable[[nn.Module], dict[int, Any]] = getter("torch.nn.Module()._forward_pre_hooks")
forward_hooks: Callable[[nn.Module], dict[int, Any]] = getter("torch.nn.Module()._forward_hooks")
backward_hooks: Callable[[nn.Module], dict[int, Any]] = getter("torch.nn.Module()._backward_hooks")
GLOBAL_MODULE_HOOKS: list[dict[int, Any]] = [
    alias(f"torch.nn.modules.module._global_{kind}_hooks")
    for kind in ("forward_pre", "forward", "backward_pre", "backward")
]

# Batch norm and instance norm have no public base, and of this spectral norm only the function that adds it is public.
NormBase = alias("torch.nn.modules.batchnorm._NormBase")
SpectralNormParametrization = alias("torch.nn.utils.parametrizations._SpectralNorm")

MODULE_FIELDS = frozenset(vars(nn.Module()))
"""The attributes that every module has, as opposed to those that its author gave it."""
FORWARD_FIELDS = frozenset({"_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks"})
"""Those of them through which a forward can get at weights."""


def is_initialised(module: nn.Module) -> bool:
    """False for one that was found in memory before `nn.Module.__init__` had run on it."""
    return "_modules" in vars(module)
