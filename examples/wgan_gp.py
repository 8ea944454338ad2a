"""WGAN-GP on a ring of points: five critic steps to each of the generator's."""

import torch
from torch import nn
from torch.utils.data import DataLoader

import gradtight as gt

CRITIC_STEPS = 5


def mlp(outputs):
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def networks():
    return {"G": mlp(2), "D": mlp(1)}


def data():
    angles = torch.rand(4096) * 2 * torch.pi
    return DataLoader(2 * torch.stack([angles.cos(), angles.sin()], 1), batch_size=128, shuffle=True)


def engine(G, D):
    d = gt.Updater(torch.optim.Adam(D.parameters(), 1e-3, betas=(0.5, 0.9)), name="d")
    g = gt.Updater(torch.optim.Adam(G.parameters(), 1e-3, betas=(0.5, 0.9)), name="g")

    def critic_loss(real, fake):
        between = torch.lerp(real, fake, torch.rand_like(real[:, :1]))
        (slope,) = d.grad(D(between).sum(), between, create_graph=True)
        return {
            "distance": D(fake).mean() - D(real).mean(),
            "penalty": 0.1 * (slope.norm(dim=1) - 1).square().mean(),
        }

    def generator_loss(real, fake):
        return -D(fake).mean()

    return gt.Engine(
        [
            gt.Phase("critic", d, critic_loss),
            gt.Phase("generator", g, generator_loss, every=CRITIC_STEPS, start=CRITIC_STEPS - 1),
        ],
        forward=lambda real: G(torch.randn_like(real)),
        modules={"G": G, "D": D},
    )


def main(steps=3000):
    nets = networks()
    engine(**nets).fit(data(), steps=steps)
    radii = nets["G"](torch.randn(1000, 2)).detach().norm(dim=1)
    print(f"The ring's radius is 2; the samples' is {radii.mean():.2f} ± {radii.std():.2f}.")


if __name__ == "__main__":
    main()
