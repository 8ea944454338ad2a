"""Random networks, ownerships and schedules, against a loop that holds each optimizer's gradients by hand."""

import random
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gradtight as gt
from tests.training.oracle import assert_near, assert_same, parameters_of
from tests.training.zoo import OPTIMIZERS, WIDTH, ZOO

STEPS = 8


def program(seed):
    """Network 0 is the forward. Optimizers own overlapping subsets of the parameters, across networks."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    kinds = ["plain", "weight norm", "tied", "unused outputs"]
    networks = [ZOO[draw.choice(kinds)]() for _ in range(draw.randint(2, 4))]
    everything = [parameter for network in networks for parameter in network.parameters()]
    sides, phases = [], []
    for _ in range(draw.randint(2, 3)):
        home = draw.randrange(len(networks))
        owned = dict.fromkeys([*networks[home].parameters(), *draw.sample(everything, draw.choice([0, 0, 2]))])
        optimizer = OPTIMIZERS[draw.choice(list(OPTIMIZERS))](list(owned))
        side = SimpleNamespace(optimizer=optimizer, accumulate=draw.choice([1, 1, 2]), clip=draw.choice([None, 0.3]))
        sides.append(side)
        for _ in range(1 if side.accumulate > 1 else draw.randint(1, 2)):
            route = [networks[index] for index in (*draw.sample(range(len(networks)), 1), home)]
            draw.shuffle(route)
            schedule = {"every": draw.choice([1, 1, 2, 3]), "start": draw.choice([0, 0, 2])}
            phases.append(SimpleNamespace(side=side, loss=loss_through(route), schedule=schedule))
    draw.shuffle(phases)
    return networks, sides, phases, everything, torch.randn(STEPS, 7, WIDTH)


def loss_through(route):
    return lambda batch, hidden: (route[1](route[0](hidden)) - batch).square().mean()


def by_hand(seed):
    networks, sides, phases, everything, batches = program(seed)
    windows = {id(side): [] for side in sides}
    for step, batch in enumerate(batches):
        for phase in phases:
            if step not in range(phase.schedule["start"], STEPS, phase.schedule["every"]):
                continue
            side, own = phase.side, parameters_of(phase.side.optimizer)
            loss = phase.loss(batch, networks[0](batch)) / side.accumulate
            (window := windows[id(side)]).append(torch.autograd.grad(loss, own, allow_unused=True))
            if len(window) == side.accumulate:
                for parameter, *grads in zip(own, *window, strict=True):
                    parameter.grad = None if grads[0] is None else sum(grads).contiguous()
                if side.clip:
                    torch.nn.utils.clip_grad_norm_(own, side.clip)
                side.optimizer.step()
                window.clear()
    return everything


def by_gradtight(seed, way):
    networks, sides, phases, everything, batches = program(seed)
    for side in sides:
        side.updater = gt.Updater(side.optimizer, accumulate=side.accumulate, clip_norm=side.clip)
    engine = gt.Engine(
        [
            gt.Phase(str(i), each.side.updater, each.loss, forward="fresh", **each.schedule)
            for i, each in enumerate(phases)
        ],
        forward=networks[0],
    )
    for step, batch in enumerate(batches):
        if way == "engine":
            engine.step(batch)
            continue
        for phase in engine.phases:
            if phase.is_scheduled(step):
                phase.updater.minimize(phase.loss(batch, networks[0](batch)))
    return everything


@pytest.mark.parametrize("way", ["updater", "engine"])
@pytest.mark.parametrize("seed", range(25))
def test_any_program_equals_its_plain_loop(seed, way):
    assert_same(by_gradtight(seed, way), by_hand(seed))


def shared_program(seed):
    """With plain SGD, which does not magnify the rounding of sums that are taken in another order."""
    networks, sides, phases, everything, batches = program(seed)
    for side in sides:
        side.optimizer = torch.optim.SGD(parameters_of(side.optimizer), lr=0.1)
    return nn.Sequential(networks[-1], networks[0]), sides, phases, everything, batches


def shared_by_hand(seed):
    """A phase gets the batch's first forward, unless a layer from its own first one onward has been stepped since."""
    chain, sides, phases, everything, batches = shared_program(seed)
    layers = [
        set(layer.parameters())
        for name, layer in chain.named_modules()
        if isinstance(layer, nn.Linear) and not name.endswith("unused")
    ]
    windows = {id(side): [] for side in sides}
    for step, batch in enumerate(batches):
        copies = {name: parameter.clone() for name, parameter in chain.named_parameters()}  # no step reaches these
        first, stepped = torch.func.functional_call(chain, copies, batch), set()
        for phase in phases:
            if step not in range(phase.schedule["start"], STEPS, phase.schedule["every"]):
                continue
            side, own = phase.side, parameters_of(phase.side.optimizer)
            start = next((index for index, layer in enumerate(layers) if layer & set(own)), len(layers))
            hidden = chain(batch) if any(layer & stepped for layer in layers[start:]) else first
            loss = phase.loss(batch, hidden) / side.accumulate
            (window := windows[id(side)]).append(torch.autograd.grad(loss, own, allow_unused=True, retain_graph=True))
            if len(window) == side.accumulate:
                for parameter, *grads in zip(own, *window, strict=True):
                    parameter.grad = None if grads[0] is None else sum(grads)
                stepped |= {parameter for parameter in own if parameter.grad is not None}
                side.optimizer.step()
                window.clear()
    return everything


@pytest.mark.parametrize("microbatches", [1, 3])
@pytest.mark.parametrize("seed", range(25))
def test_any_program_on_a_shared_forward_equals_its_plain_loop(seed, microbatches):
    chain, sides, phases, everything, batches = shared_program(seed)
    for side in sides:
        side.updater = gt.Updater(side.optimizer, accumulate=side.accumulate)
    engine = gt.Engine(
        [gt.Phase(str(i), each.side.updater, each.loss, **each.schedule) for i, each in enumerate(phases)],
        forward=chain,
        modules={"all": nn.ParameterList(everything)},  # or each Engine would search for them
        microbatches=microbatches,
    )
    for batch in batches:
        engine.step(batch)
    assert_near(everything, shared_by_hand(seed))
