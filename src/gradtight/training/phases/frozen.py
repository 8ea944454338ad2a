"""Freezing the other networks while a phase's loss runs, so that no graph is built for them."""

from collections.abc import Iterable

from torch import Tensor


class Frozen:
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        self._trainable = [parameter for parameter in parameters if parameter.requires_grad]

    def __enter__(self) -> None:
        for parameter in self._trainable:
            parameter.requires_grad = False

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for parameter in self._trainable:
            parameter.requires_grad = True
        if isinstance(error, RuntimeError) and "does not require grad" in str(error):
            error.add_note(
                "The other Updaters' parameters are frozen while a phase's loss runs. To differentiate by them, as an "
                "unrolled GAN does, call Updater.minimize in a loop of your own."
            )
