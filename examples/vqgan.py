"""VQGAN: the discriminator joins late, and the adversarial term is weighted to match the reconstruction's."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradtight as gt


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Conv2d(3, 4, 2, stride=2), nn.ConvTranspose2d(4, 3, 2, stride=2)
        self.codebook = nn.Parameter(0.3 * torch.randn(64, 4))

    def forward(self, images):
        latents = self.encoder(images).movedim(1, -1)
        codes = self.codebook[(latents.unsqueeze(-2) - self.codebook).square().sum(-1).argmin(-1)]
        commitment = F.mse_loss(codes, latents.detach()) + 0.25 * F.mse_loss(latents, codes.detach())
        straight_through = latents + (codes - latents).detach()
        return self.decoder(straight_through.movedim(-1, 1)), commitment


def networks():
    return {"G": Autoencoder(), "D": nn.Sequential(nn.Conv2d(3, 8, 3), nn.LeakyReLU(0.2), nn.Conv2d(8, 1, 3))}


def data():
    return DataLoader(F.interpolate(torch.rand(256, 3, 2, 2), size=8), batch_size=16, shuffle=True)


def engine(G, D, d_start):
    g = gt.Updater(torch.optim.Adam(G.parameters(), 3e-3), name="g")
    d = gt.Updater(torch.optim.Adam(D.parameters(), 3e-3), name="d")

    def pull(loss):
        """How hard a loss pulls at the decoder's last layer."""
        return g.grad(loss, G.decoder.weight, retain_graph=True)[0].norm()

    def g_loss(images, made):
        rebuilt, commitment = made
        terms = {"reconstruction": F.l1_loss(rebuilt, images), "commitment": commitment}
        if trainer.step_count < d_start:
            return terms
        adversarial = -D(rebuilt).mean()
        weight = 0.1 * pull(terms["reconstruction"]) / (pull(adversarial) + 1e-4)
        return gt.Loss(terms | {"adversarial": weight * adversarial}, metrics={"weight": weight})

    def d_loss(images, made):
        rebuilt, _ = made
        return F.relu(1 - D(images)).mean() + F.relu(1 + D(rebuilt)).mean()

    trainer = gt.Engine(
        [gt.Phase("g", g, g_loss), gt.Phase("d", d, d_loss, start=d_start, forward="fresh")],
        forward=G,
        modules={"G": G, "D": D},
    )
    return trainer


def main(steps=1000):
    last = engine(**networks(), d_start=steps // 2).fit(data(), steps=steps)
    print(f"Images are rebuilt from 64 codes with a mean error of {last['g/reconstruction']:.3f}.")


if __name__ == "__main__":
    main()
