"""A raw loop against its ports to frameworks."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from accelerate import Accelerator
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

import gradtight as gt
from tests.diff.runs import batches, network

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def raw(accumulate=1, clip=None):
    torch.manual_seed(0)
    model = network(8, 24, 3)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for index, (x, y) in enumerate(batches(), 1):
        (F.mse_loss(model(x), y) / accumulate).backward()
        if index % accumulate == 0:
            if clip:
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()


class Automatic(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = network(8, 24, 3)
        self.criterion = torch.nn.MSELoss()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return self.criterion(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self(batch[0] + 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Manual(L.LightningModule):
    def __init__(self, through_lightning):
        super().__init__()
        torch.manual_seed(0)
        self.automatic_optimization = False
        self.through_lightning = through_lightning
        self.gen, self.disc = network(8, 12, 3), network(3, 12, 1)

    def training_step(self, batch):
        opt_d, opt_g = self.optimizers()
        fake = self.gen(batch[0])
        opt_d.zero_grad()
        self.manual_backward((self.disc(fake.detach()) - self.disc(batch[1])).mean())
        opt_d.step()
        loss = -self.disc(fake).mean()
        opt_g.zero_grad()
        if self.through_lightning:
            self.manual_backward(loss)
        else:
            loss.backward()
        opt_g.step()

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters()) for net in (self.disc, self.gen)]


def fit(module, validate=False, **options):
    loader = DataLoader(batches(), batch_size=None)
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=1,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(module, loader, loader if validate else None)


def test_lightning_with_accumulation_and_clipping(diff):
    options = {"accumulate_grad_batches": 3, "gradient_clip_val": 0.1}
    comparison = diff(lambda: raw(3, clip=0.1), lambda: fit(Automatic(), **options))
    assert (comparison.first, comparison.unchecked) == (None, [])
    first = diff(lambda: raw(3), lambda: fit(Automatic(), **options)).first
    assert (first.step, first.stage) == (0, "gradient")
    assert "clipped at 0.1 in b" in first.message


def test_lightnings_sanity_check_is_unchecked_and_no_difference(diff):
    comparison = diff(raw, lambda: fit(Automatic(), validate=True))
    assert comparison.same
    assert comparison.unchecked == ["inputs to module in b that line up with none in a"]


def test_manual_backward_is_backward_until_there_is_a_scaler(diff):
    def half(through_lightning):
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        fit(Manual(through_lightning), plugins=[MixedPrecision("16-mixed", "cpu", scaler)])

    assert diff(lambda: fit(Manual(True)), lambda: fit(Manual(False))).same
    first = diff(lambda: half(True), lambda: half(False)).first
    assert (first.step, first.stage, first.optimizer, first.factor) == (1, "gradient", "opt_g", 1 / 1024)
    assert first.locations[0].source == "loss.backward()"


def test_an_updater_under_a_frameworks_scaler_is_not_said_to_clip_before_unscaling(diff):
    def port(limit):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        fabric = L.Fabric(accelerator="cpu", plugins=[L.fabric.plugins.MixedPrecision("16-mixed", "cpu", scaler)])
        net = network(8, 24, 3)
        updater = gt.Updater(fabric.setup_optimizers(torch.optim.AdamW(net.parameters(), lr=0.01)), clip_norm=limit)
        for x, y in batches():
            updater.minimize(F.mse_loss(net(x), y))

    assert diff(lambda: raw(clip=0.1), lambda: port(0.1), rtol=1e-5).same
    message = diff(lambda: raw(clip=0.1), lambda: port(0.05)).first.message
    assert message.endswith("clipped at 0.1 in a and clipped at 0.05 in b")


def test_accelerate_with_accumulation(diff):
    def port():
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        torch.manual_seed(0)
        net = network(8, 24, 3)
        net, adamw = accelerator.prepare(net, torch.optim.AdamW(net.parameters(), lr=0.01))
        for x, y in batches():
            with accelerator.accumulate(net):
                accelerator.backward(F.mse_loss(net(x), y))
                adamw.step()
                adamw.zero_grad()

    comparison = diff(lambda: raw(2), port)
    assert (comparison.first, comparison.unchecked) == (None, [])
