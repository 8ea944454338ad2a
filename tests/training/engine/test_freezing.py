"""What an Engine changes while a loss runs is put back, whatever happens."""

import pytest
from torch.utils.checkpoint import CheckpointFunction

from gradtight.training.engine.freezing import Frozen
from tests.training.oracle import engine_loop
from tests.training.zoo import Gan


def test_a_patch_of_another_library_is_used_and_kept(monkeypatch):
    calls, apply = [], CheckpointFunction.apply
    patch = staticmethod(lambda *arguments: calls.append(arguments) or apply(*arguments))
    monkeypatch.setattr(CheckpointFunction, "apply", patch)
    engine_loop(Gan("reentrant checkpoint"))
    assert calls
    assert vars(CheckpointFunction)["apply"] is patch


def test_an_interrupt_at_the_start_of_thawing_leaves_nothing_frozen(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Frozen, "__exit__", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine_loop(gan := Gan())
    assert all(each.requires_grad for network in (gan.G, gan.D) for each in network.parameters())
    assert "apply" not in vars(CheckpointFunction)
