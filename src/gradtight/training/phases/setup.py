"""What an Engine works out about its networks at its first step, when they are sure to be wrapped and placed."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from gradtight.errors import GradtightError
from gradtight.training.discovery import networks_of
from gradtight.training.generators import GENERATOR_TYPES, Generators, global_generators
from gradtight.training.phases.buffers import BufferState
from gradtight.training.phases.precision import Precision
from gradtight.training.replicas.layout import Layout
from gradtight.training.replicas.team import Ranks, Team
from gradtight.training.replicas.wrappers import Wrappers
from gradtight.training.update.core import Core


class Setup:
    def __init__(
        self,
        cores: Sequence[Core],
        forward: Callable[[Any], Any] | None,
        precision: Precision,
        modules: Mapping[str, nn.Module],
        state: Mapping[str, Any],
    ) -> None:
        self.forward, self.precision = forward, precision
        self._cores, self._modules, self._state = cores, modules, state
        wrappers = Wrappers()
        self.layouts = [core.layout(wrappers) for core in cores]
        self.device = self.layouts[0].parameters[0].device
        self.team = _one_team(self.layouts)
        self.communicating = wrappers.communicating()
        # FSDP2 settles at a module's first forward what is trainable, so its parameters are never frozen.
        plain = {
            each: None for layout in self.layouts for each in layout.parameters if not hasattr(each, "device_mesh")
        }
        self._others = {
            core: list(plain.keys() - set(layout.parameters)) for core, layout in zip(cores, self.layouts, strict=True)
        }

    def is_current(self) -> bool:
        return all(core.layout() is layout for core, layout in zip(self._cores, self.layouts, strict=True))

    def others(self, core: Core) -> list[Tensor]:
        """The parameters that can be frozen while this Updater's loss runs."""
        return self._others[core]

    def generators(self) -> Generators:
        named = {f"state.{name}": each for name, each in self._state.items() if isinstance(each, GENERATOR_TYPES)}
        return global_generators(self.device) | named

    def buffer_state(self) -> BufferState:
        return BufferState(self._networks)

    @cached_property
    def _networks(self) -> list[nn.Module]:
        named = list(self._modules.values())
        held = {parameter for module in named for parameter in module.parameters()}
        missing = [each for layout in self.layouts for each in layout.parameters if each not in held]
        return named + networks_of(missing) if missing else named


def _one_team(layouts: Sequence[Layout]) -> Team:
    """The ranks of the wrapped networks, which an Updater with only loose parameters then joins."""
    teams = [layout.team for layout in layouts if isinstance(layout.team, Ranks)]
    if len({tuple(team.ranks) for team in teams}) > 1:
        raise GradtightError("An Engine's networks must be on the same ranks. Give each set of ranks an Engine.")
    for layout in layouts:
        if teams and layout.team.size == 1:
            layout.join(teams[0])
    return teams[0] if teams else Team()
