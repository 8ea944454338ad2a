"""A VITS-style step: one generator forward serves both phases, and both accumulate over two batches."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.data import DataLoader

import gradtight as gt


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Conv1d(1, 16, 16, stride=8, padding=4)
        self.decoder = weight_norm(nn.ConvTranspose1d(8, 1, 16, stride=8, padding=4))

    def forward(self, wave):
        mean, log_std = self.encoder(wave).chunk(2, dim=1)
        latent = mean + log_std.exp() * torch.randn_like(mean)
        return {"wave": self.decoder(latent).tanh(), "mean": mean, "log_std": log_std}


class Discriminator(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.score = weight_norm(nn.Conv1d(1, 8, 15, stride=4)), nn.Conv1d(8, 1, 3)

    def forward(self, wave):
        features = F.leaky_relu(self.hidden(wave), 0.1)
        return self.score(features), features


def networks():
    return {"G": Generator(), "D": Discriminator()}


def data():
    tones = 0.5 * torch.sin(torch.arange(256) * torch.empty(512, 1, 1).uniform_(0.05, 0.3))
    return DataLoader(tones, batch_size=16, shuffle=True)


def divergence(mean, log_std):
    return (0.5 * (mean.square() + (2 * log_std).exp() - 1) - log_std).mean()


def engine(G, D):
    d = gt.Updater(torch.optim.AdamW(D.parameters(), 5e-3), name="d", accumulate=2)
    g = gt.Updater(torch.optim.AdamW(G.parameters(), 5e-3), name="g", accumulate=2)

    def d_loss(wave, made):
        (real, _), (fake, _) = D(wave), D(made["wave"])
        return {"real": (1 - real).square().mean(), "fake": fake.square().mean()}

    def g_loss(wave, made):
        (_, real_features), (fake, fake_features) = D(wave), D(made["wave"])
        return {
            "adversarial": (1 - fake).square().mean(),
            "features": 2 * F.l1_loss(fake_features, real_features),
            "wave": 45 * F.l1_loss(made["wave"], wave),
            "kl": divergence(made["mean"], made["log_std"]),
        }

    return gt.Engine([gt.Phase("d", d, d_loss), gt.Phase("g", g, g_loss)], forward=G, modules={"G": G, "D": D})


def main(steps=1000):
    last = engine(**networks()).fit(data(), steps=steps)
    print(f"Tones of amplitude 0.5 are rebuilt with a mean error of {last['g/wave'] / 45:.3f}.")


if __name__ == "__main__":
    main()
