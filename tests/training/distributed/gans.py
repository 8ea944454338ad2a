"""The zoo's GANs on ranks."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from tests.training.oracle import assert_near, assert_same, engine_of, updaters
from tests.training.zoo import Gan


def shard(network, **options):
    """Nested: each layer, then the whole."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    layers = [each for each in network.modules() if isinstance(each, nn.Linear)]
    if len({each.weight for each in layers}) == len(layers) > 1:
        for layer in layers:
            fully_shard(layer, mesh=mesh, **options)
    return fully_shard(network, mesh=mesh, **options)


WRAPS = {
    "ddp": DistributedDataParallel,
    "bucket view": lambda network: DistributedDataParallel(network, gradient_as_bucket_view=True, bucket_cap_mb=1e-4),
    "find unused": lambda network: DistributedDataParallel(network, find_unused_parameters=True),
    "fsdp": shard,
}
SIZE = 8  # does not divide by three


def replica(wrap, kind="plain", optimizer="SGD", size=SIZE, **options):
    gan = Gan(kind, optimizer, size=size, wrap=WRAPS.get(wrap, wrap), **options)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    gan.batches = [{name: rows.tensor_split(ranks)[rank] for name, rows in batch.items()} for batch in gan.batches]
    return gan


def whole(gan):
    return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in gan.state()]


def train(gan, way, microbatches=1, precision="32", **options):
    d, g = updaters(gan, **options)
    engine = engine_of(gan, d, g, microbatches=microbatches, precision=precision)
    for batch in gan.batches:
        if way == "engine":
            engine.step(batch)
        else:
            fake = gan.generate(batch)
            d.minimize(gan.d_loss(batch, fake), weight=len(fake))
            g.minimize(gan.g_loss(batch, fake), weight=len(fake))
    return whole(gan)


def assert_all_ranks_near(states, expected):
    assert_near(states[0], expected)
    for state in states[1:]:
        assert_same(state, states[0])


def r1(gan, batch, grad=torch.autograd.grad):
    """Reaches all of D but its last bias."""
    real = batch["real"].clone().requires_grad_()
    (slope,) = grad(gan.D(real).float().sum(), real, create_graph=True)
    return slope.square().sum(1).mean()


def train_lazily(gan, way, precision="32", microbatches=1):
    d, g = updaters(gan)
    phases = [
        gt.Phase("d", d, gan.d_loss),
        gt.Phase("r1", d, lambda batch, _: r1(gan, batch, d.grad), every=2),
        gt.Phase("g", g, gan.g_loss),
    ]
    engine = gt.Engine(phases, forward=gan.generate, precision=precision, microbatches=microbatches)
    for step, batch in enumerate(gan.batches):
        if way == "engine":
            engine.step(batch)
            continue
        fake = gan.generate(batch)
        for phase in phases:
            if phase.is_scheduled(step):
                phase.updater.minimize(phase.loss(batch, fake), weight=len(fake))
    return whole(gan)
