from dataclasses import replace

import pytest
import torch

from gradtight.recipes.hifigan.audio import Recording
from gradtight.recipes.hifigan.presets import PRESETS
from gradtight.recipes.hifigan.vocoder import Vocoder
from tests.recipes.folders import tone, write_sound


@pytest.mark.parametrize("name", PRESETS)
@pytest.mark.parametrize("frames", [0.1, 100.5])
def test_blocks_join_into_one_pass_over_the_recording(tmp_path, name, frames):
    torch.manual_seed(0)
    vocoder = Vocoder(replace(PRESETS[name], channels=32, sample_rate=8000))
    path = write_sound(tmp_path / "a.wav", tone(frames * vocoder.preset.hop / 8000, 8000))
    recording = Recording.open(path, 8000)

    whole = vocoder(vocoder.whole_frames(recording.read(0, recording.length))).flatten()

    torch.testing.assert_close(torch.cat(list(vocoder.blocks(recording, 25))), whole[: recording.length])
