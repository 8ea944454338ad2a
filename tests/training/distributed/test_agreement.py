"""What goes wrong on one rank has one outcome on all."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.distributed.gans import SIZE, replica, shard, train, whole
from tests.training.oracle import assert_same, engine_of, summed, updaters
from tests.training.zoo import WIDTH, Gan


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
    if (wrap, how) == ("ddp", "nan") and torch.__version__ < "2.13":
        pytest.skip("this torch's DDP cannot take two forwards of a batch norm before one backward")
    assert on_ranks(3, one_rank_balks, wrap, how) == [(["g"], how == "nan")] * 3


def nan_in_one_shard():
    head = shard(nn.Linear(WIDTH, 2))
    narrow = shard(nn.Linear(WIDTH, 1))  # the second rank's shard of it is empty
    updater = gt.Updater(torch.optim.SGD([*head.parameters(), *narrow.parameters()]))
    x = torch.ones(WIDTH)
    with pytest.warns(gt.GradtightWarning):
        return updater.minimize((head(x) * torch.tensor([1, torch.nan])).sum() + narrow(x).sum()).skipped


def test_a_nan_in_one_ranks_shard_is_skipped_by_all():
    assert on_ranks(2, nan_in_one_shard) == [True, True]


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
    alone = nn.Parameter(torch.tensor(float(dist.get_rank())))
    with refused("a process group of that one rank"):
        gt.Updater(torch.optim.SGD([alone])).minimize(alone + 0)
    return True


def test_what_cannot_be_exact_is_refused():
    assert all(on_ranks(2, misuse))


def fit_with_zero(out):
    gan = replica("ddp")
    gan.opt_d = ZeroRedundancyOptimizer(gan.D.parameters(), torch.optim.Adam)
    engine = engine_of(gan, *updaters(gan))
    with pytest.raises(gt.GradtightError, match="optimizer of 'd' gives its state to one rank only"):
        engine.fit(gan.batches, steps=2, out=out)
    return engine.step_count


def test_an_optimizer_that_cannot_be_checkpointed_is_refused_before_the_first_step(tmp_path):
    assert on_ranks(2, fit_with_zero, tmp_path) == [0, 0]
