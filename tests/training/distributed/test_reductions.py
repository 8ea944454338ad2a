"""When gradients are reduced, and how often."""

import contextlib
from collections import Counter

import pytest
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils._python_dispatch import TorchDispatchMode

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.distributed.gans import (
    SIZE,
    WRAPS,
    assert_all_ranks_near,
    replica,
    train,
    train_lazily,
    whole,
)
from tests.training.oracle import engine_of, updaters
from tests.training.zoo import Gan


def with_own_no_sync(wrap):
    gan = replica(wrap)
    d, g = updaters(gan, accumulate=2)
    for step, batch in enumerate(gan.batches):
        with contextlib.ExitStack() as stack:
            for network in (gan.G, gan.D):
                if wrap == "fsdp":
                    network.set_requires_gradient_sync(step == 1)
                elif step != 1:  # and so, wrongly, in the last step too
                    stack.enter_context(network.no_sync())
            fake = gan.generate(batch)
            d.minimize(gan.d_loss(batch, fake))
            g.minimize(gan.g_loss(batch, fake))
    return whole(gan)


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_users_own_no_sync_changes_nothing(wrap):
    assert_all_ranks_near(on_ranks(2, with_own_no_sync, wrap), train(Gan(size=SIZE), "updater", accumulate=2))


def with_a_foreign_backward():
    gan = replica("bucket view")
    d, g = updaters(gan, accumulate=2)
    for batch in gan.batches:
        fake = gan.generate(batch)
        d.minimize(gan.d_loss(batch, fake))
        g.minimize(gan.g_loss(batch, fake))
        gan.D(gan.generate(batch)).sum().backward()
    return whole(gan)


def test_another_backward_cannot_overwrite_a_window_through_bucket_views():
    assert_all_ranks_near(on_ranks(2, with_a_foreign_backward), train(Gan(size=SIZE), "updater", accumulate=2))


class Reductions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(hasattr(each, "full_tensor") for each in types):
            return NotImplemented
        self.count += function.namespace == "c10d" and "reduce" in function.__name__
        return function(*args, **(kwargs or {}))


def count_reductions(wrap, way):
    gan, counts = replica(wrap), Counter()

    def counted(name, function):
        def wrapper(*args):
            with Reductions() as reductions:
                result = function(*args)
            counts[name] += reductions.count
            return result

        return wrapper

    d, g = gt.Updater(gan.opt_d, accumulate=2), gt.Updater(gan.opt_g, accumulate=100)
    engine = engine_of(gan, d, g, microbatches=2)
    for batch in gan.batches:
        if way == "engine":
            counted("d", engine.step)(batch)
        else:
            fake = gan.generate(batch)
            counted("d", d.minimize)(gan.d_loss(batch, fake))
            counted("g's backward", g.minimize)(gan.g_loss(batch, fake))
    counted("g", g.flush)()
    return +counts


@pytest.mark.parametrize("way", ["updater", "engine"])
@pytest.mark.parametrize(("wrap", "each"), [("ddp", 1), ("fsdp", 2)])  # FSDP2 has one for each of the two layers
def test_a_network_is_reduced_once_per_update_and_never_in_anothers_phase(wrap, each, way):
    assert on_ranks(2, count_reductions, wrap, way) == [{"d": 2 * each, "g": each}] * 2


def with_a_communication_hook():
    gan, calls = replica("ddp"), []

    def hook(name, bucket):
        calls.append(name)
        return allreduce_hook(None, bucket)

    gan.D.register_comm_hook("d", hook)
    gan.G.register_comm_hook("g", hook)
    state = train_lazily(gan, "engine")
    return calls, state


def test_a_communication_hook_carries_the_gradients():
    calls, states = zip(*on_ranks(2, with_a_communication_hook), strict=True)
    assert "".join(calls[0]) == "ddgdg" * 2
    assert_all_ranks_near(states, train_lazily(Gan(size=SIZE), "engine"))
