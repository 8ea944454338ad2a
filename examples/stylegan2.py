"""StyleGAN2's lazy regularisation: R1 and path length are phases of their own, which run now and then."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import gradtight as gt

R1_EVERY, PATH_EVERY = 16, 4


def mlp(outputs):
    return nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, outputs))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.mapping, self.synthesis = mlp(2), mlp(2)

    def forward(self, real):
        styles = self.mapping(torch.randn_like(real))
        return self.synthesis(styles), styles


def networks():
    return {"G": Generator(), "D": mlp(1)}


def data():
    return DataLoader(3 + 0.5 * torch.randn(4096, 2), batch_size=64, shuffle=True)


def lazy_adam(network, every):
    """Makes up for the extra step that a regulariser takes in `every` batches."""
    ratio = every / (every + 1)
    return torch.optim.Adam(network.parameters(), 2e-3 * ratio, betas=(0.0, 0.99**ratio))


def engine(G, D):
    g, d = gt.Updater(lazy_adam(G, PATH_EVERY), name="g"), gt.Updater(lazy_adam(D, R1_EVERY), name="d")
    mean_length = torch.zeros(())

    def g_loss(real):
        fake, _ = G(real)
        return F.softplus(-D(fake)).mean()

    def path_length(real):
        fake, styles = G(real)
        (slope,) = g.grad((fake * torch.randn_like(fake)).sum(), styles, create_graph=True)
        lengths = slope.norm(dim=1)
        mean_length.lerp_(lengths.detach().mean(), 0.01)
        return PATH_EVERY * 0.1 * (lengths - mean_length).square().mean()  # `every` never rescales a loss.

    def d_loss(real):
        fake, _ = G(real)
        return {"fake": F.softplus(D(fake)).mean(), "real": F.softplus(-D(real)).mean()}

    def r1(real):
        real = real.detach().requires_grad_()
        (slope,) = d.grad(D(real).sum(), real, create_graph=True)
        return R1_EVERY * 0.5 * slope.square().sum(1).mean()

    return gt.Engine(
        [
            gt.Phase("g", g, g_loss),
            gt.Phase("path", g, path_length, every=PATH_EVERY),
            gt.Phase("d", d, d_loss),
            gt.Phase("r1", d, r1, every=R1_EVERY),
        ],
        modules={"G": G, "D": D},
        state={"mean_length": mean_length},
    )


def main(steps=2000):
    nets = networks()
    engine(**nets).fit(data(), steps=steps)
    samples, _ = nets["G"](torch.empty(1000, 2))
    print(f"The data is 3.00 ± 0.50; the samples are {samples.mean():.2f} ± {samples.std():.2f}.")


if __name__ == "__main__":
    main()
