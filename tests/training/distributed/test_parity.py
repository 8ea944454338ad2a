"""Real ranks over gloo, against one process on the joined batch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.distributed.gans import (
    SIZE,
    WRAPS,
    assert_all_ranks_near,
    r1,
    replica,
    shard,
    train,
    train_lazily,
    whole,
)
from tests.training.oracle import plain_loop, plain_step, updaters
from tests.training.zoo import Gan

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


def scaled_with_a_loose_gain(wrap):
    torch.manual_seed(0)
    network, gain = nn.Sequential(nn.Linear(4, 4)), nn.Parameter(torch.ones(4))
    network = WRAPS[wrap](network) if wrap else network
    optimizer = torch.optim.SGD([*network.parameters(), gain], 0.1)
    updater = gt.Updater(optimizer, scaler=torch.amp.GradScaler("cpu", init_scale=64.0))
    for _ in range(2):
        updater.minimize((network(torch.ones(4, 4)) * gain).square().mean())
    return gain.detach()


def test_a_scaler_over_sharded_and_loose_parameters():
    assert_all_ranks_near(on_ranks(2, scaled_with_a_loose_gain, "fsdp"), scaled_with_a_loose_gain(None))
