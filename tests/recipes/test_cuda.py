"""What a CPU can show of the recipes' work on a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gradtight.recipes import cuda
from gradtight.recipes.dcgan import engine as dcgan
from gradtight.recipes.dcgan import models
from gradtight.recipes.hifigan import engine as hifigan
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.generator import Generator, overlap_add
from gradtight.recipes.hifigan.presets import ISTFT_HOP, ISTFT_SIZE, PRESETS


class Reads(TorchDispatchMode):
    """Counts the operations that would wait for a device."""

    count = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.count += operation.overloadpacket.__name__ in ("_local_scalar_dense", "equal", "nonzero", "is_nonzero")
        return operation(*args, **kwargs or {})


def vocoder():
    tiny = PRESETS["tiny"]
    return hifigan.build_engine(tiny, Generator(tiny), Discriminators(tiny)), {"audio": torch.randn(1, 1, 1024)}


def pictures():
    engine = dcgan.build_engine(models.Generator(16, width=4), models.Discriminator(16, width=4))
    return engine, {"image": torch.randn(4, 3, 16, 16), "noise": torch.randn(4, models.NOISE_SIZE)}


@pytest.mark.parametrize("build", [vocoder, pictures])
def test_a_step_reads_the_device_once_for_each_update_and_draws_nothing(build, monkeypatch):
    (engine, batch), reads, tolist = build(), Reads(), torch.Tensor.tolist
    random = torch.get_rng_state()

    def counted(tensor):
        reads.count += 1
        return tolist(tensor)

    monkeypatch.setattr(torch.Tensor, "tolist", counted)
    with reads:
        engine.step(batch), engine.step(batch)
    assert reads.count == 4
    assert torch.equal(torch.get_rng_state(), random)


def test_overlap_add_is_the_inverse_stft():
    spectrum, window = torch.randn(2, ISTFT_SIZE // 2 + 1, 21, dtype=torch.cfloat), torch.hann_window(ISTFT_SIZE)
    expected = torch.istft(spectrum, ISTFT_SIZE, ISTFT_HOP, window=window).unsqueeze(1)
    torch.testing.assert_close(overlap_add(spectrum, window), expected)


@pytest.mark.parametrize("repeatable", [False, True])
def test_cudnn_is_tuned_unless_the_bits_must_repeat(repeatable, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", repeatable)
    with cuda.tuned_convolutions(True):
        assert not cuda.tuned_convolutions(False)(lambda: torch.backends.cudnn.benchmark)()
        assert torch.backends.cudnn.benchmark is not repeatable
    assert not torch.backends.cudnn.benchmark
