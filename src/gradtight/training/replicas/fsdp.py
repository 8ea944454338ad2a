"""Taking gradients from FSDP2 and having it reduce them once, when an Updater is about to step.

An optimizer holds FSDP2's sharded parameters, but the graph holds their gathered twins, and FSDP2 reduces in
every backward that passes through a module. It has no public way to the twins, or to a reduction on its own.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from gradtight.training.autograd.backward import Gradients
from gradtight.training.nests import tensors_in

_watched: WeakSet[nn.Module] = WeakSet()
_differentiated_twice: WeakSet[nn.Module] = WeakSet()


class Sharded:
    """One outermost FSDP2 module, with those nested in it."""

    def __init__(self, root: Any) -> None:
        self.root = root
        self._states = list(dict.fromkeys(each._get_fsdp_state() for each in root.modules() if is_sharded(each)))
        self._groups = [group for state in self._states for group in _groups(state)]
        self._entries = [entry for group in self._groups for entry in group.fsdp_params]
        if root not in _watched:
            _watched.add(root)
            for module in filter(is_sharded, root.modules()):
                module.register_forward_hook(_watch_for_penalty)

    def parameters(self) -> list[Tensor]:
        return [entry.sharded_param for entry in self._entries]

    def ranks(self) -> list[int]:
        return list(self._entries[0].sharded_param.device_mesh.mesh.flatten().tolist())

    def twins(self) -> dict[Tensor, Tensor]:
        """The gathered twin of each parameter that has been through a forward."""
        return {entry.sharded_param: entry._unsharded_param for entry in self._gathered_entries()}

    @contextmanager
    def holding_gradients(self, *, for_penalty: bool) -> Iterator[None]:
        """Let a backward leave its gradients on the twins, unreduced."""
        # A penalty's backward uses the weights before it reaches the hooks that would gather them.
        keep_gathered = for_penalty and any(module in _differentiated_twice for module in self.root.modules())
        flags = [(group, group.reduce_grads, group.reshard_after_backward) for group in self._groups]
        dtypes = [(entry, getattr(entry, "reduce_dtype", None)) for entry in self._entries]
        for entry, _ in dtypes:
            entry.reduce_dtype = None  # or the gradient would be moved off its twin
        for group in self._groups:
            group.reduce_grads = False
            if keep_gathered:
                group.reshard_after_backward = False
                group.unshard()
                group.wait_for_unshard()
        try:
            yield
        finally:
            for entry, dtype in dtypes:
                entry.reduce_dtype = dtype
            for group, reduce_grads, reshard in flags:
                group.reduce_grads, group.reshard_after_backward = reduce_grads, reshard
                if keep_gathered:
                    group.reshard()

    def widen(self, grads: Gradients) -> None:
        """Sum in the precision that FSDP2 reduces in, as its own accumulation does."""
        for entry in self._entries:
            if entry.sharded_param in grads and entry.reduce_dtype is not None:
                grads[entry.sharded_param] = grads[entry.sharded_param].to(entry.reduce_dtype)

    def reduce(self, grads: Gradients) -> Gradients:
        """Each rank's shard of the mean of whole gradients. All ranks have the same keys."""
        self.root._get_fsdp_state()._lazy_init()
        flags = [
            (group, group.reduce_grads, group.all_reduce_grads, group.reshard_after_backward) for group in self._groups
        ]
        before = {parameter: parameter.grad for parameter in self.parameters()}
        for group in self._groups:
            entries = [entry for entry in group.fsdp_params if entry.sharded_param in grads]
            if entries and not hasattr(entries[0], "_unsharded_param"):  # a window loaded before any forward
                group.unshard()
                group.wait_for_unshard()
            for entry in entries:
                entry.unsharded_accumulated_grad = grads[entry.sharded_param].to(
                    group._reduce_dtype or entry._unsharded_param.dtype
                )
            group.reduce_grads = group.all_reduce_grads = group.reshard_after_backward = True
        for entry in self._gathered_entries():
            entry.sharded_param.grad = entry._unsharded_param.grad = None
        try:
            self.root._get_fsdp_state()._root_post_backward_final_callback()
            return {parameter: parameter.grad for parameter in grads if parameter.grad is not None}
        finally:
            for group, *values in flags:
                group.reduce_grads, group.all_reduce_grads, group.reshard_after_backward = values
            for parameter, grad in before.items():
                parameter.grad = grad

    def _gathered_entries(self) -> list[Any]:
        return [entry for entry in self._entries if hasattr(entry, "_unsharded_param")]


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


def _groups(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # older torch has at most one


def _watch_for_penalty(module: nn.Module, _: Any, output: Any) -> None:
    def note(_: Tensor) -> None:
        if torch.is_grad_enabled():  # in a backward, that means create_graph
            _differentiated_twice.add(module)

    for tensor in tensors_in(output):
        if tensor.requires_grad:
            tensor.register_hook(note)
