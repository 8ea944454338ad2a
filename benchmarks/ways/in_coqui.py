"""Coqui Trainer at its best: the tuned step as the model's own `optimize`, with no logs or checkpoints."""

import logging
import sys
import tempfile
from typing import Any

from torch import nn
from trainer import Trainer, TrainerArgs, TrainerConfig, TrainerModel
from trainer.logging.dummy_logger import DummyLogger

from benchmarks.ways import Batches
from benchmarks.ways.by_hand import TunedStep
from benchmarks.workloads import Gan
from gradtight.recipes.loader import Batch

logging.getLogger("trainer").setLevel(logging.WARNING)
_NEVER = sys.maxsize


class _Model(TrainerModel):
    def __init__(self, gan: Gan) -> None:
        super().__init__()
        self.gan, self.G, self.D = gan, gan.G, gan.D

    def get_optimizer(self) -> list[Any]:
        return [self.gan.opt_d, self.gan.opt_g]

    def get_scheduler(self, optimizer: object) -> list[Any]:
        return [None, None]

    def get_criterion(self) -> list[nn.Module]:
        return [nn.Identity(), nn.Identity()]

    def on_init_end(self, trainer: Trainer) -> None:
        self.step = TunedStep(self.gan, lambda loss: self.scaled_backward(loss, trainer))

    def optimize(self, batch: Batch, trainer: Trainer) -> tuple[dict[str, Any], dict[str, Any]]:
        self.step(batch)
        return {"model_outputs": None}, {"loss": 0.0}  # it insists on a loss, and would wait for a real one

    def forward(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("optimize calls the networks itself")

    def get_data_loader(self, *_: Any, **__: Any) -> Any:
        raise NotImplementedError("the Trainer is handed its loader")


def train(gan: Gan, batches: Batches) -> None:
    config = TrainerConfig(
        epochs=1, run_eval=False, save_checkpoints=False, save_best_after=_NEVER, print_step=_NEVER, plot_step=_NEVER
    )
    loader: Any = batches
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        Trainer(
            TrainerArgs(gpu=gan.device.index),
            config,
            folder,
            dashboard_logger=DummyLogger(),
            model=_Model(gan),
            train_loader=loader,
            parse_command_line_args=False,
        ).fit()
