from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import audio_utils

from gradtight.recipes.hifigan.mel import LogMel
from gradtight.recipes.hifigan.presets import PRESETS


@pytest.mark.parametrize(
    ("rate", "full_band", "top_hz"), [(22_050, False, 8000), (22_050, True, 11_025), (8000, False, 4000)]
)
def test_log_mel_equals_an_independent_one(rate, full_band, top_hz):
    audio = np.random.default_rng(0).normal(0, 0.1, 4096)
    audio[2000:] = 0
    filters = audio_utils.mel_filter_bank(513, 80, 0, top_hz, rate, norm="slaney", mel_scale="slaney")
    window = audio_utils.window_function(1024, "hann")
    power = audio_utils.spectrogram(np.pad(audio, 384, "reflect"), window, 1024, 256, power=2, center=False)
    expected = np.log(np.maximum(filters.T @ np.sqrt(power + 1e-9), 1e-5))

    mel = LogMel(replace(PRESETS["v1"], sample_rate=rate), full_band=full_band)

    np.testing.assert_allclose(mel(torch.from_numpy(audio).view(1, 1, -1))[0], expected, atol=1e-4)


def test_autocast_does_not_change_it():
    mel, audio = LogMel(PRESETS["tiny"]), torch.randn(2, 1, 512).bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        under_autocast = mel(audio)
    assert torch.equal(under_autocast, mel(audio.float()))
