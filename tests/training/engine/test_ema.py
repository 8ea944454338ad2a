import pytest
import torch
from torch import nn

import gradtight as gt
from tests.ranks import on_ranks
from tests.training.runs import assert_same, batches, whole, wrapped


def pulled(net, parameters, name="p", **updating):
    updater = gt.Updater(torch.optim.SGD(parameters, 0.1), name=name, **updating)
    return gt.Phase(name, updater, lambda batch, *_: net(batch).square().mean())


def test_each_parameter_is_averaged_after_its_own_steps_only():
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
    ema = gt.EMA(net, decay=0.75)
    nn.init.ones_(net[0].weight)  # The average starts where training does.
    phases = [pulled(net, net[0].parameters(), "a"), pulled(net, net[1].parameters(), "b", accumulate=2)]
    engine = gt.Engine(phases, callbacks=[ema])
    expected = {name: p.detach().clone() for name, p in net.named_parameters()}
    for step, batch in enumerate(batches()):
        engine.step(batch)
        for name, parameter in net.named_parameters():
            if name.startswith("0") or step % 2:
                expected[name] = 0.75 * expected[name] + 0.25 * parameter.detach()
    torch.testing.assert_close(ema.state_dict(), expected)


def test_applied_swaps_the_weights_in_and_out_even_under_autocast_and_after_an_error():
    net = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(net.weight)
    ema = gt.EMA(net, decay=0.5)
    nn.init.constant_(net.weight, 4)
    ema.update()
    with torch.autocast("cpu"):
        assert net(torch.ones(1)) == 4
        with pytest.raises(gt.GradtightError, match="averaged weights"), ema.applied():
            assert net(torch.ones(1)) == 2
            ema.update()
        assert net(torch.ones(1)) == 4


def test_small_steps_survive_16_bit_weights():
    net = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(net.weight)
    ema = gt.EMA(net)
    nn.init.constant_(net.weight, 2)
    for _ in range(100):
        ema.update()
    assert ema.state_dict()["weight"].item() == pytest.approx(2 - 0.999**100, rel=1e-4)


def test_misuse_is_named():
    with pytest.raises(gt.GradtightError, match="between 0 and 1"):
        gt.EMA(nn.Linear(1, 1), decay=999)
    with pytest.raises(gt.GradtightError, match="weight differ"):
        gt.EMA(nn.Linear(1, 1)).load_state_dict(gt.EMA(nn.Linear(2, 1)).state_dict())


def averaged_outputs(wrap):
    torch.manual_seed(0)
    net = wrapped(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)), wrap)
    ema = gt.EMA(net, 0.5)
    engine, outputs = gt.Engine([pulled(net, net.parameters())], callbacks=[ema]), []
    for batch in batches():
        engine.step(batch)
        with torch.no_grad():
            outputs.append(net(batch))
            with ema.applied():
                outputs.append(net(batch))
    return outputs, {name: whole(average) for name, average in ema.state_dict().items()}


@pytest.mark.parametrize("wrap", ["ddp", "fsdp"])
def test_replicas_average_as_one_process_does(wrap):
    assert_same(on_ranks(2, averaged_outputs, wrap), [averaged_outputs(None)] * 2)


def test_the_average_follows_layers_that_are_added_moved_and_replaced():
    net = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    ema = gt.EMA(net, decay=0.5)

    def averages_after(value):
        for layer in net:
            nn.init.constant_(layer.weight, value)
        ema.update()
        return [average.item() for average in ema.state_dict().values()]

    ema.load_state_dict({"0.weight": torch.zeros(1, 1), "1.weight": torch.zeros(1, 1)})
    assert averages_after(4) == [2, 2]
    net.insert(0, nn.Linear(1, 1, bias=False))
    assert averages_after(8) == [8, 5, 5]
    net[2] = nn.Linear(1, 1, bias=False)
    assert averages_after(1) == [4.5, 3, 1]
