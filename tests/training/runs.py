"""A small GAN with every kind of state that a resume can lose, for the tests of `fit`."""

import json
import random
import warnings
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import gradtight as gt
from gradtight.training.distributed.world import rank, world_size


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)
    random.seed(number)


def noise():
    """A number from each global generator."""
    return torch.rand(()).item() + np.random.normal() + random.gauss()


class Noisy(Dataset):
    def __len__(self):
        return 20

    def __getitem__(self, index):
        return torch.arange(3.0).add(index).sin() + 0.1 * noise()


def noisy_loader(**options):
    if world_size() > 1:
        return DataLoader(Noisy(), 2, sampler=DistributedSampler(Noisy()), drop_last=True, **options)
    return DataLoader(Noisy(), 4, shuffle=True, **options)


def wrapped(module, wrap):
    if wrap == "fsdp":
        mesh = init_device_mesh("cpu", (world_size(),))
        fully_shard(module[0], mesh=mesh)
        return fully_shard(module, mesh=mesh)
    if wrap == "compile":
        return torch.compile(module, backend="eager")
    return DistributedDataParallel(module) if wrap == "ddp" else module


def gan(wrap=None, *, callbacks=(), width=5, precision="32", start=0):
    """A resumed run has another `start`, so that whatever is not restored shows."""
    seed(start)
    G = nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.2), nn.Linear(width, 3))
    first = nn.Linear(3, 4) if wrap == "fsdp" else nn.utils.parametrizations.spectral_norm(nn.Linear(3, 4))
    G, D = wrapped(G, wrap), wrapped(nn.Sequential(first, nn.Tanh(), nn.Linear(4, 1)), wrap)
    seed(start + 1 + rank())
    opt_d, opt_g = torch.optim.Adam(D.parameters(), 0.01), torch.optim.AdamW(G.parameters(), 0.01)
    d = gt.Updater(opt_d, name="d", accumulate=3, scheduler=LambdaLR(opt_d, lambda n: 1 / (n + 1)))
    g = gt.Updater(opt_g, name="g", scheduler=ExponentialLR(opt_g, 0.8), scheduler_interval="epoch")
    pool = []

    def d_loss(batch, fake):
        pool.append(fake.detach())
        old = pool.pop(random.randrange(len(pool))) if len(pool) > 3 else pool[0]
        real, fake = D(torch.cat([batch, old])).chunk(2)
        return {"real": (real - 1).square().mean(), "fake": fake.square().mean()}

    def g_loss(batch, fake):
        return gt.Loss({"adversarial": (D(fake) - 1).square().mean()}, metrics={"spread": fake.std()})

    return gt.Engine(
        [gt.Phase("d", d, d_loss), gt.Phase("g", g, g_loss)],
        forward=lambda batch: G(torch.randn_like(batch) + 0.1 * noise()),
        modules={"G": G, "D": D},
        precision=precision,
        state={"pool": pool},
        callbacks=[gt.EMA(G, 0.9), *callbacks],
    )


def fit(engine, out, steps=14, loader=None, **options):
    def validate():
        with engine.callbacks[0].applied() as G:
            return {"size": G(torch.randn(4, 3) + noise()).abs().mean()}

    defaults = {"validate": validate, "validate_every": 4, "log_every": 2, "progress": False}
    loader = noisy_loader() if loader is None else loader
    return engine.fit(loader, steps=steps, out=out, **defaults | options)


def line(optimizer=torch.optim.SGD, *, state=None, callbacks=(), schedule=None, **updating):
    """The smallest Engine: one layer, pulled towards zero."""
    torch.manual_seed(0)
    net = nn.Linear(3, 2)
    opt = optimizer(net.parameters(), lr=0.05)
    updater = gt.Updater(opt, name="u", scheduler=schedule and schedule(opt), **updating)
    phase = gt.Phase("p", updater, lambda batch, *_: net(batch).square().mean())
    return gt.Engine([phase], modules={"net": net}, state=state, callbacks=callbacks)


def batches(count=4):
    return list(torch.arange(count * 6.0).cos().view(count, 2, 3))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(engine):
    return [whole(value) for module in engine.modules.values() for value in module.state_dict().values()]


def everything(engine):
    """What a run ends with, read without the checkpoint code."""
    optimizers = [updater.optimizer for updater in engine.updaters.values()]
    return {
        "weights": weights(engine),
        "slots": [
            whole(value)
            for opt in optimizers
            for p in opt.param_groups[0]["params"]
            for _, value in sorted(opt.state[p].items())
        ],
        "rates": [opt.param_groups[0]["lr"] for opt in optimizers],
        "ema": [whole(value) for value in engine.callbacks[0].state_dict().values()],
        "pool": engine.state["pool"],
        "noise": noise(),
    }


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def rows(out):
    return [json.loads(text) for text in (out / "metrics.jsonl").read_text().splitlines()]


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in (out / "checkpoints").glob("step-????????"))


def hook(name, function):
    """A callback with one method."""
    return type("Hook", (gt.Callback,), {name: staticmethod(function)})()


class Crash(Exception):
    pass


def at_step(step, action):
    return hook("batch_end", lambda engine, *_: action() if engine.step_count == step else None)


def crash():
    raise Crash


@contextmanager
def no_warnings():
    with warnings.catch_warnings():
        warnings.simplefilter("error", gt.GradtightWarning)
        yield


def same_on_all_ranks(tensor):
    others = [torch.empty_like(tensor) for _ in range(world_size())]
    dist.all_gather(others, tensor)
    return all(torch.equal(tensor, other) for other in others)
