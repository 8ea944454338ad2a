"""Small training runs with a place to plant a difference at every stage."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def network(*widths):
    layers = [layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def batches(count=6, size=16):
    generator = torch.Generator().manual_seed(1)
    return [(x, x[:, :3].sin()) for x in torch.randn(count, size, 8, generator=generator)]


def regression(plant=None, at=3, *, optimizer=torch.optim.Adam, steps=6, build=None, half=None, **settings):
    """A run in which `plant[stage](thing)` is called at step `at`, or at every step if that is None."""

    def run():
        torch.manual_seed(0)
        model = build() if build else network(8, 24, 3)
        opt = optimizer(model.parameters(), **{"lr": 0.01} | settings)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, enabled=half == torch.float16)
        for step, (x, y) in enumerate(batches(steps)):

            def reach(stage, thing, step=step):
                change = (plant or {}).get(stage) if at in (None, step) else None
                changed = change(thing) if change else None
                return thing if changed is None else changed

            with torch.no_grad():
                reach("weights", model)
            x, y = reach("batch", (x, y))
            with torch.autocast("cpu", half, enabled=half is not None):
                loss = F.mse_loss(model(x).float(), y)
            if reach("clear", True):
                opt.zero_grad()
            scaler.scale(reach("loss", loss)).backward()
            reach("gradient", model)
            opt = reach("optimizer", opt)
            scaler.step(opt)
            scaler.update()
        return model

    return run


def gan(stage=None, at=None, seed=0, steps=12, size=1e-7):
    """Two optimizers in turn. At optimizer step `at`, one element changes at `stage`: by `size`, or one bit."""

    def nudge(tensor, chance):
        flat = tensor.detach().view(-1)
        index = int(torch.randint(len(flat), (), generator=chance))
        flat[index] = flat[index].nextafter(torch.tensor(torch.inf)) + size * tensor.detach().norm()

    def run():
        torch.manual_seed(seed)
        chance = torch.Generator().manual_seed(seed)
        gen, disc = network(4, 12, 8), network(8, 20, 1)
        opt_d = torch.optim.Adam(disc.parameters(), lr=0.01)
        opt_g = torch.optim.SGD(gen.parameters(), lr=0.05, momentum=0.9)
        for step in range(steps):
            now = stage if step == at else None
            for_d = (step % 2 == 0) != (now == "schedule")
            net, opt = (disc, opt_d) if for_d else (gen, opt_g)
            target = net[2].weight
            noise, real = torch.randn(16, 4), torch.randn(16, 8)
            if now == "weights":
                nudge(target, chance)
            if now == "input":
                nudge(noise, chance)
            fake = gen(noise)
            loss = F.softplus(disc(fake.detach()) - disc(real) if for_d else -disc(fake)).mean()
            opt.zero_grad()
            (loss * (1.1 if now == "loss" else 1)).backward()
            if now == "gradient":
                nudge(target.grad, chance)
            if now == "hyperparameters":
                opt.param_groups[0]["lr"] *= 1.0001
            if now == "update":
                opt.state[target]["exp_avg" if for_d else "momentum_buffer"].neg_().mul_(100)
            opt.step()

    return run
