"""Lightning at its best: manual optimization with the tuned step, and a barebones Trainer."""

import logging
import warnings
from dataclasses import replace
from typing import Any

import lightning
from lightning.fabric.utilities.warnings import PossibleUserWarning

from benchmarks.ways import Batches
from benchmarks.ways.by_hand import TunedStep
from benchmarks.workloads import Gan
from gradtight.recipes.loader import Batch

logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)


class _Module(lightning.LightningModule):
    def __init__(self, gan: Gan) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.gan, self.G, self.D = gan, gan.G, gan.D

    def configure_optimizers(self) -> Any:
        return self.gan.opt_d, self.gan.opt_g

    def on_train_start(self) -> None:
        wrapped: Any = self.optimizers()
        self.step = TunedStep(replace(self.gan, opt_d=wrapped[0], opt_g=wrapped[1]), self.manual_backward)

    def transfer_batch_to_device(self, batch: Batch, *_: Any, **__: Any) -> Batch:
        return batch  # it is there already

    def training_step(self, batch: Batch) -> None:
        self.step(batch)


def train(gan: Gan, batches: Batches) -> None:
    devices: int | list[int] = 1 if gan.device.index is None else [gan.device.index]
    with warnings.catch_warnings(action="ignore", category=PossibleUserWarning):
        trainer = lightning.Trainer(accelerator=gan.device.type, devices=devices, max_epochs=1, barebones=True)
        trainer.fit(_Module(gan), batches)
