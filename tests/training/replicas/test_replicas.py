"""Real ranks over gloo, against one process on the joined batch."""

import contextlib
import warnings
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.oracle import assert_near, assert_same, engine_of, plain_loop, plain_step, summed, updaters
from tests.training.zoo import WIDTH, Gan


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


KINDS = ["weight norm", "spectral norm", "tied", "unused outputs"]
SETTINGS = [
    ("updater", {}),
    ("updater", {"accumulate": 2}),
    ("engine", {"clip_norm": 0.1}),
    ("engine", {"microbatches": 2}),
]
CASES = [("plain", *each) for each in SETTINGS] + [(kind, *each) for kind in KINDS for each in SETTINGS[1::2]]


def train_cases(wrap):
    return [train(replica(wrap, kind), way, **options) for kind, way, options in CASES]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("wrap", WRAPS)
def test_ranks_equal_one_process_on_the_joined_batch(wrap, ranks):
    for (kind, way, options), *states in zip(CASES, *on_ranks(ranks, train_cases, wrap), strict=True):
        if "accumulate" in options:
            expected = train(Gan(kind, size=SIZE), way, **options)
        else:
            expected = plain_loop(Gan(kind, size=SIZE), options.get("clip_norm"))
        assert_all_ranks_near(states, expected)


def without_dropout(wrap):
    return lambda network: wrap(network.eval())


def train_awkward(wrap, kind, way):
    return train(replica(without_dropout(WRAPS[wrap]), kind), way, accumulate=2)


@pytest.mark.parametrize("way", ["updater", "engine"])
@pytest.mark.parametrize(
    ("wrap", "kind"),
    [("ddp", "sparse"), *((wrap, kind) for wrap in ("ddp", "fsdp") for kind in ("checkpoint", "reentrant checkpoint"))],
)
def test_sparse_gradients_and_checkpoints(wrap, kind, way):
    expected = train(Gan(kind, size=SIZE, wrap=nn.Module.eval), way, accumulate=2)
    assert_all_ranks_near(on_ranks(2, train_awkward, wrap, kind, way), expected)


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


def train_lazily_each_way(wrap):
    ways = [("updater", 1), ("engine", 1), ("engine", 2)]
    return [train_lazily(replica(wrap), way, microbatches=parts) for way, parts in ways]


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("wrap", WRAPS)
def test_a_lazy_penalty_that_leaves_a_parameter_unreached(wrap, ranks):
    plain = Gan(size=SIZE)
    for step, batch in enumerate(plain.batches):
        fake = plain.generate(batch)
        plain_step(plain.opt_d, plain.d_loss(batch, fake))
        if step % 2 == 0:
            plain_step(plain.opt_d, r1(plain, batch))
            assert plain.D[-1].bias.grad is None
        plain_step(plain.opt_g, plain.g_loss(batch, fake))
    for states in zip(*on_ranks(ranks, train_lazily_each_way, wrap), strict=True):
        assert_all_ranks_near(states, plain.state())


def overflowing(gan):
    """An overflow on one rank, in the second step."""
    if not dist.is_initialized() or dist.get_rank() == 1:
        gan.batches[1]["real"][0] = 1e6
    d, g = (gt.Updater(each, clip_norm=1, scaler=torch.amp.GradScaler("cpu", 256)) for each in (gan.opt_d, gan.opt_g))
    engine = engine_of(gan, d, g, precision="fp16")
    stepped = [update.stepped for batch in gan.batches for update in engine.step(batch).values()]
    return stepped, d.scaler.get_scale(), whole(gan)


def overflowing_replica(wrap):
    return overflowing(replica(wrap))


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_fp16_backs_off_on_all_ranks(wrap, ranks):
    stepped, scale, state = overflowing(Gan(size=SIZE))
    assert (stepped.count(False), scale) == (2, 128)
    results = on_ranks(ranks, overflowing_replica, wrap)
    for result in results:
        assert result[:2] == (stepped, scale)
        assert_same(result[2], results[0][2])
    torch.testing.assert_close(results[0][2], state, rtol=0, atol=1e-3)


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


def one_rank_balks(wrap, how):
    gan = replica(wrap, "batch norm", size=12)
    d, g = updaters(gan)
    balks, d_loss = dist.get_rank() == 1, gan.d_loss

    def loss(batch, fake):
        if how == "none at once" and balks:
            return None
        value = summed(d_loss(batch, fake))
        return {"nan": value * torch.nan, "none at last": None}.get(how, value) if balks else value

    phases = [gt.Phase("d", d, loss, when=lambda _: how != "when" or not balks), gt.Phase("g", g, gan.g_loss)]
    before = [each.clone() for each in gan.D.parameters()]
    with warnings.catch_warnings(record=True, action="always", category=gt.GradtightWarning) as caught:
        if how == "none to minimize":
            batch = gan.batches[0]
            value = d_loss(batch, gan.generate(batch))
            updates = {
                "d": d.minimize(None if balks else value),
                "g": g.minimize(gan.g_loss(batch, gan.generate(batch))),
            }
        else:
            updates = gt.Engine(phases, forward=gan.generate, microbatches=2).step(gan.batches[0])
    gan.state()  # FSDP2 shards again
    assert_same(list(gan.D.parameters()), before)
    said = sum(each.category is gt.GradtightWarning for each in caught)
    return [name for name, update in updates.items() if update.stepped], said


@pytest.mark.parametrize("how", ["nan", "when", "none at once", "none at last", "none to minimize"])
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_what_one_rank_skips_all_skip(wrap, how):
    assert on_ranks(3, one_rank_balks, wrap, how) == [(["g"], how == "nan")] * 3


def routed(gan):
    """A loose parameter, a head that only the last rank's samples reach, and a masked mean."""
    gain = nn.Parameter(torch.ones(()))

    def loss(batch):
        outputs, mask = gan.D(batch["real"]), batch["real"] > 0
        terms = {"masked": (gain * outputs["used"] * mask).square().sum() / mask.sum()}
        if batch["rare"].any():
            terms["rare"] = (outputs["unused"][0].square().mean(1) * batch["rare"]).mean()
        return gt.Loss(terms, counts={"masked": mask.sum()})

    phases = [
        gt.Phase("d", gt.Updater(gan.opt_d), loss),
        gt.Phase("gain", gt.Updater(torch.optim.SGD([gain], 0.1)), loss),
    ]
    engine = gt.Engine(phases)
    for batch in gan.batches:
        rare = torch.zeros(len(batch["real"]))
        rare[-1] = not dist.is_initialized() or dist.get_rank() == dist.get_world_size() - 1
        engine.step(batch | {"rare": rare})
    return [gain.data, *whole(gan)]


def routed_replica(wrap):
    return routed(replica(lambda network: WRAPS[wrap](network.heads), "unused outputs"))


@pytest.mark.filterwarnings("ignore:.*'rare' has no gradient")
@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_loose_parameters_counts_and_parameters_that_only_one_rank_reaches(wrap):
    expected = routed(Gan("unused outputs", size=SIZE, wrap=lambda network: network.heads))
    assert_all_ranks_near(on_ranks(3, routed_replica, wrap), expected)


class Both(nn.ModuleDict):
    def forward(self, name, x):
        return self[name](x)


def one_wrapper_round_both(way):
    gan = replica(lambda network: network)
    networks = Both({"G": gan.G, "D": gan.D})
    both = DistributedDataParallel(networks)
    gan.G, gan.D, gan.state = (lambda x: both("G", x)), (lambda x: both("D", x)), networks.state_dict().values
    return train(gan, way)


@pytest.mark.parametrize("way", ["updater", "engine"])
def test_one_ddp_wrapper_round_both_networks_works(way):
    assert_all_ranks_near(on_ranks(2, one_wrapper_round_both, way), plain_loop(Gan(size=SIZE)))


def with_lbfgs(gan):
    gan.opt_g, gan.opt_d = (torch.optim.LBFGS(each.parameters(), lr=0.1, max_iter=2) for each in (gan.G, gan.D))
    return train(gan, "engine")


def replica_with_lbfgs():
    return with_lbfgs(replica("ddp", batches=1))


def test_lbfgs_sees_the_loss_of_the_joined_batch():
    assert_all_ranks_near(on_ranks(3, replica_with_lbfgs), with_lbfgs(Gan(size=SIZE, batches=1)))


def generator_first_in_mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    return generator_first(replica(lambda network: shard(network, mp_policy=policy)))


def generator_first(gan):
    d, g = updaters(gan, accumulate=2)
    engine = gt.Engine([gt.Phase("g", g, gan.g_loss), gt.Phase("d", d, gan.d_loss)], forward=gan.generate)
    for batch in gan.batches:
        engine.step(batch)
    return whole(gan)


def test_a_sharded_network_whose_first_forward_is_in_anothers_phase_learns():
    expected = generator_first(Gan(size=SIZE))
    torch.testing.assert_close(on_ranks(2, generator_first_in_mixed_precision)[0], expected, rtol=0, atol=1e-3)


def misuse():
    def refused(message):
        return pytest.raises(gt.GradtightError, match=message)

    gan = replica("fsdp")
    d, g = updaters(gan)
    fake = gan.generate(batch := gan.batches[0])
    g_loss = gan.g_loss(batch, fake)
    d.minimize(gan.d_loss(batch, fake))
    with refused("stale, because Updater 'd' stepped"):
        g.minimize(g_loss)
    with refused("static_graph"):
        train(replica(lambda network: DistributedDataParallel(network, static_graph=True)), "engine")
    gan = replica("ddp")
    gan.opt_d.add_param_group({"params": [nn.Parameter(torch.full((WIDTH,), float(dist.get_rank())))]})
    with refused("must be the same on all ranks"):
        train(gan, "engine")
    alone = nn.Parameter(torch.zeros(()))
    with pytest.warns(gt.GradtightWarning, match="each rank trains a copy"):
        gt.Updater(torch.optim.SGD([alone])).minimize(alone + 0)
    return True


def test_what_cannot_be_exact_is_refused():
    assert all(on_ranks(2, misuse))


def gathering():
    rank = dist.get_rank() if dist.is_initialized() else 0
    norm = nn.BatchNorm1d(2)
    norm.running_mean += rank
    return gt.gather({"rows": [torch.full((rank + 1, 2), rank)], "loss": torch.tensor(rank / 2), "k": "v"}), gt.gather(
        norm
    )


def test_gather_joins_nested_outputs_and_stacks_buffers():
    for outputs, buffers in on_ranks(2, gathering):
        assert outputs["rows"][0].tolist() == [[0, 0], [1, 1], [1, 1]]
        assert (outputs["loss"].tolist(), outputs["k"]) == ([0, 0.5], "v")
        assert buffers["running_mean"].tolist() == [[0, 0], [1, 1]]
    outputs, buffers = gathering()
    assert (outputs["loss"].shape, buffers["running_mean"].shape) == ((1,), (1, 2))


def nan_in_one_shard():
    head = shard(nn.Linear(WIDTH, 2))
    narrow = shard(nn.Linear(WIDTH, 1))  # the second rank's shard of it is empty
    updater = gt.Updater(torch.optim.SGD([*head.parameters(), *narrow.parameters()]))
    x = torch.ones(WIDTH)
    with pytest.warns(gt.GradtightWarning):
        return updater.minimize((head(x) * torch.tensor([1, torch.nan])).sum() + narrow(x).sum()).skipped


def test_a_nan_in_one_ranks_shard_is_skipped_by_all():
    assert on_ranks(2, nan_in_one_shard) == [True, True]


def with_a_term_on_the_weights(gan):
    weights, g_loss = list(gan.G.parameters()), gan.g_loss

    def loss(batch, fake):
        size = sum(each.square().sum() for each in weights)
        return g_loss(batch, fake) | {"size": size.full_tensor() if dist.is_initialized() else size}

    gan.g_loss = loss
    return train(gan, "engine")


def sharded_with_a_term_on_the_weights():
    return with_a_term_on_the_weights(replica("fsdp"))


def test_a_term_on_sharded_weights_counts():
    assert_all_ranks_near(on_ranks(2, sharded_with_a_term_on_the_weights), with_a_term_on_the_weights(Gan(size=SIZE)))
