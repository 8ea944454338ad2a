"""A CPU that behaves as a CUDA graph does, in the place of `CudaDevice`.

A capture notes the aten operations, refuses to read a value, and leaves every tensor and the generator as they were.
A replay runs those operations on the same tensors, with the same plain arguments, and no other Python.
"""

from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

HOST = torch.int16  # the tensors that play the part of those on the host


def tensors(tree):
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


def address(tensor):
    return tensor.untyped_storage().data_ptr()


def pinned(tensor):
    """The memory that it has now, whatever is done to the tensor object later."""
    view = torch.empty(0, dtype=tensor.dtype).set_(
        tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    view = torch._neg_view(view) if tensor.is_neg() else view
    return view.conj() if tensor.is_conj() else view


def random_state():
    return torch.get_rng_state().numpy().tobytes()


def set_random_state(state):
    torch.set_rng_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.before, self.first_state = [], {}, random_state()

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        given = tensors((args, kwargs))
        is_on_host = given and all(each.dtype == HOST for each in given)
        if function.namespace == "profiler" or function.is_view or is_on_host:
            return function(*args, **kwargs)
        if torch.Tag.data_dependent_output in function.tags or function is torch.ops.aten.nonzero.default:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        for each in given:
            if address(each) not in self.before:
                self.before[address(each)] = each.untyped_storage(), each.untyped_storage().clone()
        arguments = tree_map_only(torch.Tensor, pinned, (args, kwargs))
        is_random = torch.Tag.nondeterministic_seeded in function.tags
        state = random_state() if is_random else None
        result = function(*args, **kwargs)
        if torch.Tag.inplace_view not in function.tags:
            draws = (state, random_state()) if is_random else None
            self.operations.append((function, arguments, [pinned(each) for each in tensors(result)], draws))
        return result

    def undo(self):
        self.last_state = random_state()
        for storage, before in self.before.values():
            storage.copy_(before)
        set_random_state(self.first_state)

    @torch.no_grad()
    def replay(self):
        """A kernel draws at a fixed offset from where the generator stands, so a capture may go back to a state."""
        states = {self.first_state: random_state()}
        for function, (args, kwargs), outputs, draws in self.operations:
            if draws:
                set_random_state(states[draws[0]])
            for output, result in zip(outputs, tensors(function(*args, **kwargs)), strict=True):
                if address(output) != address(result):
                    output.copy_(result)
            if draws:
                states[draws[1]] = random_state()
        set_random_state(states[self.last_state])


class StandIn:
    device, generator = torch.device("cpu"), torch.default_generator
    rate_dtype = torch.float64  # the CPU's fused Adam computes with a double

    @classmethod
    def of(cls, device):
        return cls()

    def holds(self, tensor):
        return tensor.dtype != HOST

    def modes(self):
        return ()

    def renew_pool(self):
        """There is no pool."""

    def has_room_for_an_eager_step(self):
        return True

    def recover(self):
        """A failed capture leaves nothing behind."""

    def side_stream(self):
        return nullcontext()

    def reporting_waits(self, report):
        return nullcontext()

    @contextmanager
    def capturing(self):
        graph = Graph()
        try:
            with graph:
                yield graph.replay
        finally:
            graph.undo()
