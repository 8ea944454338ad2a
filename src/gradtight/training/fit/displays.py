"""Where a person watches a run: the progress bar and TensorBoard."""

import sys
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from gradtight.errors import GradtightError
from gradtight.training.fit.log import Row


class Progress:
    """A bar with each phase's loss and the latest validation."""

    def __init__(self, step: int, steps: int, *, shown: bool) -> None:
        watched = sys.stderr.isatty() or "ipykernel" in sys.modules
        interval = 0.2 if watched else 30  # Every refresh stays in a log file.
        self._bar = tqdm(
            total=steps,
            initial=step,
            unit="step",
            disable=not shown,
            mininterval=interval,
            dynamic_ncols=True,
        )
        self._values: dict[str, str] = {}

    def advance(self) -> None:
        self._bar.update()

    def show(self, row: Row) -> None:
        for name, value in row.items():
            if name.endswith("/loss") or name.startswith("val/"):
                self._values[name] = f"{value:.4g}"
        self._bar.set_postfix(self._values, refresh=False)

    def say(self, text: str) -> None:
        if not self._bar.disable:
            self._bar.write(text, sys.stderr)

    def close(self) -> None:
        self._bar.close()


def tensorboard_writer(out: Path, first_step: int) -> Any:
    """A writer that hides what an interrupted run had logged from `first_step` on."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise GradtightError("tensorboard=True needs: pip install 'gradtight[tensorboard]'") from error
    return SummaryWriter(out / "tensorboard", purge_step=first_step)
