"""Taking gradients from FSDP2 and having it reduce them once, when an Updater is about to step.

An optimizer holds FSDP2's sharded parameters, but the graph holds their gathered twins, and FSDP2 reduces in
every backward that passes through a module. It has no public way to the twins, or to a reduction on its own.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from gradtight._torch.check import guarded
from gradtight._torch.pytree import tensors_in
from gradtight.training.autograd.backward import Gradients
from gradtight.training.distributed.rank_group import RankGroup
from gradtight.training.dtensors import mesh_of

_watched: WeakSet[nn.Module] = WeakSet()
_differentiated_twice: WeakSet[nn.Module] = WeakSet()


class Sharded:
    """One outermost FSDP2 module, with those nested in it."""

    @guarded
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

    def rank_group(self) -> RankGroup:
        mesh = mesh_of(self._entries[0].sharded_param)
        return RankGroup(*mesh.get_all_groups(), ranks=mesh.mesh.flatten().tolist())

    def twins(self) -> dict[Tensor, Tensor]:
        """The gathered twin of each parameter that has been through a forward."""
        gathered = (entry for entry in self._entries if hasattr(entry, "_unsharded_param"))
        return {entry.sharded_param: entry._unsharded_param for entry in gathered}

    def is_differentiated_twice(self) -> bool:
        """A penalty's backward uses the weights before it reaches the hooks that would gather them."""
        return any(module in _differentiated_twice for module in self.root.modules())

    @contextmanager
    def holding_gradients(self, *, gathered: bool) -> Iterator[None]:
        """Let backwards leave their gradients on the twins, unreduced; if `gathered`, with no communication at all."""
        with ExitStack() as stack:
            stack.enter_context(_set_on(self._entries, reduce_dtype=None))  # or a gradient is moved off its twin
            stack.enter_context(_set_on(self._groups, reduce_grads=False))
            if gathered:
                stack.enter_context(_set_on(self._groups, reshard_after_backward=False))
                for group in self._groups:
                    _gather(group)
                    stack.callback(group.reshard)
            yield

    @guarded
    def widen(self, grads: Gradients) -> None:
        """Sum in the precision that FSDP2 reduces in, as its own accumulation does."""
        for group, entry in self._entries_of(grads):
            if group._reduce_dtype is not None:
                grads[entry.sharded_param] = grads[entry.sharded_param].to(group._reduce_dtype)

    @guarded
    def reduce(self, grads: Gradients) -> Gradients:
        """Each rank's shard of the mean of whole gradients. All ranks have the same keys."""
        state = self.root._get_fsdp_state()
        state._lazy_init()
        for group, entry in self._entries_of(grads):
            if not hasattr(entry, "_unsharded_param"):  # gradients that were loaded before any forward
                _gather(group)
            dtype = entry.reduce_dtype or entry._unsharded_param.dtype
            entry.unsharded_accumulated_grad = grads[entry.sharded_param].to(dtype)
        with (
            _set_on([*self.parameters(), *self.twins().values()], grad=None),
            _set_on(self._groups, reduce_grads=True, all_reduce_grads=True, reshard_after_backward=True),
        ):
            state._root_post_backward_final_callback()
            return {parameter: parameter.grad for parameter in grads if parameter.grad is not None}

    def _entries_of(self, grads: Gradients) -> list[tuple[Any, Any]]:
        return [(group, entry) for group in self._groups for entry in group.fsdp_params if entry.sharded_param in grads]


def is_sharded(module: nn.Module) -> bool:
    return hasattr(type(module), "_get_fsdp_state")


@contextmanager
def _set_on(things: Sequence[Any], **values: Any) -> Iterator[None]:
    before = [(thing, name, getattr(thing, name, None)) for thing in things for name in values]
    for thing, name, _ in before:
        setattr(thing, name, values[name])
    try:
        yield
    finally:
        for thing, name, value in before:
            setattr(thing, name, value)


def _gather(group: Any) -> None:
    group.unshard()
    group.wait_for_unshard()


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
