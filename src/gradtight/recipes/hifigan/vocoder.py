"""Resynthesis: audio to its mel spectrogram, and back through a trained generator."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import soundfile
import torch
from torch import Tensor, nn

from gradtight import GradtightError
from gradtight.recipes import replicas, weights
from gradtight.recipes.files import replacing
from gradtight.recipes.hifigan.audio import Recording
from gradtight.recipes.hifigan.decoding import Samples, opened
from gradtight.recipes.hifigan.generator import Generator
from gradtight.recipes.hifigan.mel import LogMel
from gradtight.recipes.hifigan.presets import PRESETS, SAMPLE_RATES, Preset
from gradtight.recipes.reading import BrokenFileError

_BLOCK_FRAMES = 1024
_CONTEXT_FRAMES = 32  # more than any preset looks to either side
_OUTPUT_SUFFIXES = (".wav", ".flac")
_SOFTWARE = "gradtight"


class Vocoder(nn.Module):
    """Maps audio (batch, 1, frames * hop) to the generator's rendering of it."""

    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self.preset = preset
        self.mel = LogMel(preset)
        self.generator = Generator(preset)

    @classmethod
    def load(cls, run: Path) -> "Vocoder":
        path = weights.generator_of(run)
        model = weights.describe(path, "hifigan")
        preset, rate = str(model.get("preset")), model.get("sample_rate")
        if preset not in PRESETS:
            raise GradtightError(f"{path} has the unknown preset {preset:.40}: upgrade gradtight.")
        if not isinstance(rate, int) or rate not in SAMPLE_RATES:
            raise GradtightError(f"{path} is damaged: {rate!r:.40} is no sample rate that a run can have.")
        vocoder = cls(replace(PRESETS[preset], sample_rate=rate))
        weights.load(vocoder.generator, path, model)
        return vocoder.eval()

    @property
    def device(self) -> torch.device:
        return self.mel.window.device

    def forward(self, audio: Tensor) -> Tensor:
        rendered: Tensor = self.generator(self.mel(audio))
        return rendered

    def whole_frames(self, audio: Samples) -> Tensor:
        """The samples as a batch of one, with silence up to the end of a frame and at least one window."""
        length = max(math.ceil(len(audio) / self.preset.hop) * self.preset.hop, self.preset.fft_size)
        return torch.from_numpy(np.pad(audio, (0, length - len(audio)))).view(1, 1, -1).to(self.device)

    @torch.no_grad()
    def blocks(self, recording: Recording, frames: int = _BLOCK_FRAMES) -> Iterator[Tensor]:
        """What one pass over the whole recording would give, a block at a time, in constant memory."""
        block, context = frames * self.preset.hop, _CONTEXT_FRAMES * self.preset.hop
        for start in range(0, recording.length, block):
            first, end = max(0, start - context), min(start + block + context, recording.length)
            rendered = self(self.whole_frames(recording.read(first, end - first))).flatten()
            yield rendered[start - first : min(start + block, end) - first]


def write(path: Path, blocks: Iterable[Samples], rate: int) -> None:
    """Mono in 16 bits, with gradtight's name in the file's tags."""
    with (
        replacing(path.resolve()) as partial,  # a link stays a link
        partial.open("wb") as file,
        soundfile.SoundFile(file, "w", rate, channels=1, format=path.suffix[1:]) as sound,
    ):
        sound.software = _SOFTWARE
        for block in blocks:
            sound.write(block)


def _is_ours(path: Path) -> bool:
    """Whether `write` made the file."""
    try:
        with opened(path) as sound:
            return bool(sound.software.partition(" ")[0] == _SOFTWARE)  # libsndfile adds its own name
    except BrokenFileError:
        return False


def vocode(run: Path, source: Path, target: Path, *, cpu: bool = False) -> None:
    """Write `source` as the run's generator renders it: as long, in mono, at the run's sample rate."""
    if target.suffix.lower() not in _OUTPUT_SUFFIXES:
        raise GradtightError(f"{target} must end in {' or '.join(_OUTPUT_SUFFIXES)}.")
    vocoder = Vocoder.load(run).to(replicas.choose_device(cpu))
    recording = Recording.open(source, vocoder.preset.sample_rate)
    if target.exists() and target.samefile(source):
        raise GradtightError(f"{target} is the input, and would be lost: choose another name.")
    if os.path.lexists(target) and not _is_ours(target):
        raise GradtightError(
            f"{target} exists and lacks gradtight's tag, so it stays: choose another name, or delete it."
        )
    write(target, (block.cpu().numpy() for block in vocoder.blocks(recording)), recording.rate)
