"""Everything that an Engine trains or keeps, by name."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from gradtight._torch.unwrapping import reshard
from gradtight.training.discovery import networks_of
from gradtight.training.fit.checkpoints.encoding import is_stateful

if TYPE_CHECKING:
    from gradtight.training.engine.engine import BaseEngine


class Inventory:
    """`modules` includes trained networks that the user did not name, lest their buffers be lost."""

    def __init__(self, engine: "BaseEngine") -> None:
        self.engine = engine
        self.parameters = [p for updater in engine.updaters.values() for p in updater.parameters()]
        self.device = self.parameters[0].device
        self.modules: dict[str, nn.Module] = dict(engine.modules)
        if unnamed := self._outside_modules(self.parameters):
            self.modules |= {f"unnamed-{index}": found for index, found in enumerate(networks_of(unnamed))}
        self.bare_parameters = {str(i): p for i, p in enumerate(self._outside_modules(unnamed))}
        self.stateful_callbacks = _by_class(filter(is_stateful, engine.callbacks))

    def _outside_modules(self, parameters: list[Tensor]) -> list[Tensor]:
        reshard(self.modules.values())
        inside = {id(parameter) for module in self.modules.values() for parameter in module.parameters()}
        return [parameter for parameter in parameters if id(parameter) not in inside]


def _by_class(things: Iterable[Any]) -> dict[str, Any]:
    """Numbered from the second of a class on."""
    seen: Counter[str] = Counter()
    named = {}
    for thing in things:
        name = type(thing).__name__
        seen[name] += 1
        named[name if seen[name] == 1 else f"{name}-{seen[name]}"] = thing
    return named
