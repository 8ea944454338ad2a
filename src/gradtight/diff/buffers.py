"""Follow what networks hold besides the weights that optimizers step on."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as modules
from torch.utils.weak import WeakIdKeyDictionary

from gradtight.diff.sketching import fingerprints, hashes
from gradtight.diff.steps import Buffer
from gradtight.probe.hooks import Hooks
from gradtight.probe.names import Names

# Reading this many elements takes milliseconds. Beyond it, what has never changed, such as the base under a LoRA,
# is read ever more seldom.
ALWAYS_READ_ELEMENTS = 1 << 22
# A search for names costs milliseconds, and a program may make a module at every step.
MOST_SEARCHES = 16
MOST_BUFFERS = 50_000


@dataclass
class _Followed:
    slot: int
    name: str
    shape: tuple[int, ...]
    hash: int | None = None
    has_changed: bool = False


Held = tuple[nn.Module, str, Tensor]


class BufferWatch:
    """Knows every module that is made, copied or called, and keeps none alive."""

    def __init__(self, hooks: Hooks) -> None:
        self.overflowed = False
        self._modules = WeakIdKeyDictionary()
        # For each module, the attributes that have been stepped on. They stay out if their optimizer is dropped.
        self._trained = WeakIdKeyDictionary()
        self._slots = count()
        self._looks = self._searches = 0

        def registered(module: nn.Module, *_: Any) -> None:
            if not is_dynamo_compiling():
                hooks.run(self._add, module)

        hooks.callback(modules.register_module_buffer_registration_hook(registered).remove)
        hooks.callback(modules.register_module_parameter_registration_hook(registered).remove)
        hooks.around(nn.Module, "__setstate__", lambda module, *_: self._add(module))

    def called(self, network: nn.Module) -> None:
        """It may have been made before the recording began."""
        if network not in self._modules:
            for module in network.modules():
                self._add(module)

    def changes(self, trained: set[int]) -> list[Buffer]:
        """What is new or has changed since the last call. `trained` has the ids of the optimizers' parameters."""
        self._looks += 1
        held = self._due(self._enrol(list(self._held(trained))))
        found = hashes(tensor for _, _, tensor in held)
        changed = [each for each, now in zip(held, found, strict=True) if self._followed(each).hash != now]
        buffers = []
        for each, fingerprint in zip(changed, fingerprints(tensor for _, _, tensor in changed), strict=True):
            module, key, tensor = each
            followed = self._followed(each)
            followed.has_changed, followed.hash = followed.hash is not None, fingerprint.hash
            kind, is_parameter = f"{type(module).__name__}.{key}", isinstance(tensor, nn.Parameter)
            buffers.append(Buffer(followed.slot, followed.name, kind, followed.shape, is_parameter, fingerprint))
        return buffers

    def _add(self, module: nn.Module) -> None:
        self._modules.setdefault(module, {})

    def _followed(self, held: Held) -> _Followed:
        followed: _Followed = self._modules[held[0]][held[1]]
        return followed

    def _held(self, trained: set[int]) -> Iterator[Held]:
        for module in list(self._modules.keys()):
            # Private: `named_buffers` is slow, and fails on a module whose `__init__` has failed.
            own = vars(module).get("_buffers", {}), vars(module).get("_parameters", {})
            for key, tensor in (*own[0].items(), *own[1].items()):
                if id(tensor) in trained:
                    self._trained.setdefault(module, set()).add(key)
                elif key not in self._trained.get(module, ()) and _is_readable(tensor):
                    yield module, key, tensor

    def _enrol(self, held: list[Held]) -> list[Held]:
        new = [(module, key, tensor) for module, key, tensor in held if key not in self._modules[module]]
        self._searches += bool(new)
        names = Names() if new and self._searches <= MOST_SEARCHES else None
        for module, key, tensor in new:
            slot = next(self._slots)
            self.overflowed = slot >= MOST_BUFFERS
            if not self.overflowed:
                owner = (names and names.of(module)) or type(module).__name__
                self._modules[module][key] = _Followed(slot, f"{owner}.{key}", tuple(tensor.shape))
        return [each for each in held if each[1] in self._modules[each[0]]]

    def _due(self, held: list[Held]) -> list[Held]:
        if self._looks.bit_count() == 1 or sum(tensor.numel() for _, _, tensor in held) <= ALWAYS_READ_ELEMENTS:
            return held
        return [each for each in held if self._is_likely_to_change(each)]

    def _is_likely_to_change(self, held: Held) -> bool:
        followed = self._followed(held)
        return followed.has_changed or followed.hash is None or not isinstance(held[2], nn.Parameter)


def _is_readable(tensor: Any) -> bool:
    """Not a shard, which takes all ranks to read, nor a lazy, quantized or freed tensor."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return False
    return not (tensor.is_meta or tensor.is_quantized or tensor.is_nested) and tensor.untyped_storage().nbytes() > 0
