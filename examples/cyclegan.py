"""CycleGAN between dark and bright images. The generators step first; the judges see pooled, older fakes."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gradtight as gt

POOL_SIZE = 4


def convnet(outputs):
    return nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.LeakyReLU(0.2), nn.Conv2d(8, outputs, 1))


def networks():
    return {"to_a": convnet(3), "to_b": convnet(3), "judge_a": convnet(1), "judge_b": convnet(1)}


def data():
    dark, bright = torch.rand(256, 3, 8, 8) - 1, torch.rand(256, 3, 8, 8)
    return DataLoader(TensorDataset(dark, bright), batch_size=8, shuffle=True)


def pooled(pool, fake):
    """Once the pool is full, the new fake takes the place of a random one, which may be itself."""
    pool.append(fake.detach())
    return pool.pop(random.randrange(len(pool))) if len(pool) > POOL_SIZE else pool[-1]


def miss(scores, target):
    return (scores - target).square().mean()


def engine(to_a, to_b, judge_a, judge_b):
    g = gt.Updater(torch.optim.Adam([*to_a.parameters(), *to_b.parameters()], 2e-3), name="g")
    d = gt.Updater(torch.optim.Adam([*judge_a.parameters(), *judge_b.parameters()], 2e-3), name="d")
    pool_a, pool_b = [], []

    def translate(batch):
        a, b = batch
        return to_a(b), to_b(a)

    def g_loss(batch, fakes):
        (a, b), (fake_a, fake_b) = batch, fakes
        return {
            "adversarial": miss(judge_a(fake_a), 1) + miss(judge_b(fake_b), 1),
            "cycle": 10 * (F.l1_loss(to_a(fake_b), a) + F.l1_loss(to_b(fake_a), b)),
        }

    def d_loss(batch, fakes):  # The same fakes, though the generators have stepped.
        (a, b), (fake_a, fake_b) = batch, fakes
        return {
            "a": miss(judge_a(a), 1) + miss(judge_a(pooled(pool_a, fake_a)), 0),
            "b": miss(judge_b(b), 1) + miss(judge_b(pooled(pool_b, fake_b)), 0),
        }

    return gt.Engine(
        [gt.Phase("g", g, g_loss), gt.Phase("d", d, d_loss)],
        forward=translate,
        modules={"to_a": to_a, "to_b": to_b, "judge_a": judge_a, "judge_b": judge_b},
        state={"pool_a": pool_a, "pool_b": pool_b},  # So that checkpoints hold the pools.
    )


def main(steps=1000):
    nets = networks()
    engine(**nets).fit(data(), steps=steps)
    brightened = nets["to_b"](torch.rand(64, 3, 8, 8) - 1).detach()
    print(f"Bright images have a mean of 0.5; translated dark ones have {brightened.mean():.2f}.")


if __name__ == "__main__":
    main()
