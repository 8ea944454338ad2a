"""The recipes' own Engines are captured."""

from dataclasses import replace

import torch

from gradtight.recipes.dcgan import engine as dcgan
from gradtight.recipes.dcgan import models
from gradtight.recipes.hifigan import engine as hifigan
from gradtight.recipes.hifigan.discriminators import Discriminators
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.presets import PRESETS
from tests.training.engine.capture.twins import DEVICE, WARM_UP, assert_equal


def assert_captured(build, **shapes):
    results = []
    for capture in (False, True):
        torch.manual_seed(0)
        engine = build()
        engine.capture = capture
        for _ in range(WARM_UP + 1):
            updates = engine.step({name: torch.randn(2, *shape, device=DEVICE) / 4 for name, shape in shapes.items()})
        results.append([update.loss for update in updates.values()])
    assert engine.replays == 1
    if DEVICE == "cpu":
        assert_equal(*results)
    else:  # the backward of a reflecting pad sums in no fixed order
        torch.testing.assert_close(*results, rtol=1e-2, atol=0)


def test_dcgan():
    def build():
        return dcgan.build_engine(
            models.Generator(32, width=4).to(DEVICE), models.Discriminator(32, width=4).to(DEVICE)
        )

    assert_captured(build, image=(3, 32, 32), noise=(models.NOISE_SIZE,))


def test_hifigan():
    preset = replace(PRESETS["v3"], channels=16, discriminator_width=1 / 8, segment=1024)

    def build():
        return hifigan.build_engine(preset, Generator(preset).to(DEVICE), Discriminators(preset).to(DEVICE))

    assert_captured(build, audio=(1, preset.segment))
