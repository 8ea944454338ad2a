"""The recipes' Engines on a GPU: streams, pinned batches and capture."""

import numpy as np
import pytest
import torch

from gradtight.recipes.dcgan import engine as dcgan
from gradtight.recipes.dcgan import models
from gradtight.recipes.hifigan import engine as hifigan
from gradtight.recipes.hifigan import losses
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.presets import PRESETS
from gradtight.recipes.loader import Loader

TINY = PRESETS["tiny"]
STEPS = 12

pytestmark = pytest.mark.filterwarnings("error::gradtight.GradtightWarning")


def test_streams_change_no_gradient(device):
    def gradients(streams):
        torch.manual_seed(0)
        judges = Discriminators(TINY, streams=streams).to(device)
        real, fake = torch.randn(2, 2, 1, TINY.segment).to(device)
        fake.requires_grad_()
        for _ in range(3):  # later rounds reuse the memory that earlier ones have freed
            sum(losses.generator_terms(*judges(real, fake), torch.zeros(())).values()).backward()
        return torch.cat([each.grad.flatten() for each in (fake, *judges.parameters())])

    apart, together = gradients(streams=True), gradients(streams=False)
    assert (apart - together).norm() < 1e-4 * together.norm()


@pytest.mark.parametrize(("istft", "precision"), [(False, "32"), (True, "bf16")])
def test_the_vocoder_is_captured(device, istft, precision):
    preset = PRESETS["istft"] if istft else TINY
    torch.manual_seed(0)
    networks = Generator(preset).to(device), Discriminators(TINY, streams=True).to(device)
    engine = hifigan.build_engine(preset, *networks, precision=precision, capture=True)
    steps = STEPS if device.type == "cuda" else 1
    updates = [engine.step({"audio": torch.randn(2, 1, TINY.segment, device=device) / 10}) for _ in range(steps)]
    assert all(update.stepped for step in updates for update in step.values())
    assert (engine.replays > 0) == (device.type == "cuda")


class Noise:
    def __len__(self):
        return 32

    def draw(self, index, random):
        shapes = {"image": (3, 16, 16), "noise": models.NOISE_SIZE}
        return {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def test_dcgan_on_pinned_batches_is_the_same_run_with_capture(device):
    is_cuda = device.type == "cuda"

    def trained(capture):
        torch.manual_seed(0)
        networks = models.Generator(16, width=8).to(device), models.Discriminator(16, width=8).to(device)
        engine = dcgan.build_engine(*networks, capture=capture)
        engine.fit(Loader(Noise(), 8, 0, pinned=capture and is_cuda), steps=STEPS, progress=False)
        return engine.replays, [network.state_dict() for network in networks]

    (replays, captured), (_, eager) = trained(capture=True), trained(capture=False)
    torch.testing.assert_close(captured, eager, rtol=0, atol=0)
    assert (replays > 0) == is_cuda
