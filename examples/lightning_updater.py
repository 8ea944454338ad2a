"""A GAN in Lightning's manual optimization, with Updaters in place of toggling, detaching and clearing."""

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradtight as gt


def mlp(outputs):
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def networks():
    return {"G": mlp(2), "D": mlp(1)}


def data():
    return DataLoader(2 + 0.5 * torch.randn(4096, 2), batch_size=128, shuffle=True)


class Gan(lightning.LightningModule):
    def __init__(self, G, D):
        super().__init__()
        self.automatic_optimization = False
        self.G, self.D = G, D

    def configure_optimizers(self):
        return [torch.optim.Adam(net.parameters(), 2e-4, betas=(0.5, 0.999)) for net in (self.D, self.G)]

    def on_train_start(self):
        # On Lightning's own wrappers, so that its precision, hooks and step count keep working.
        opt_d, opt_g = self.optimizers()
        self.d = gt.Updater(opt_d, name="d", clip_norm=1.0)
        self.g = gt.Updater(opt_g, name="g")

    def training_step(self, real):
        fake = self.G(torch.randn_like(real))
        d = self.d.minimize(F.softplus(-self.D(real)).mean() + F.softplus(self.D(fake)).mean())
        g = self.g.minimize(F.softplus(-self.D(fake)).mean())
        self.log_dict({"d": d.loss, "g": g.loss}, prog_bar=True)


def train(loader, steps, G, D):
    # Lightning counts the steps of both optimizers.
    trainer = lightning.Trainer(max_steps=2 * steps, devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(Gan(G, D), loader)


def main(steps=2000):
    nets = networks()
    train(data(), steps, **nets)
    samples = nets["G"](torch.randn(1000, 2)).detach()
    print(f"The data are 2 ± 0.5; the samples are {samples.mean():.2f} ± {samples.std():.2f}.")


if __name__ == "__main__":
    main()
