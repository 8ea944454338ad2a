"""Resynthesis: audio to its mel spectrogram, and back through a trained generator."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from gradtight.recipes.hifigan.audio import Recording
from gradtight.recipes.hifigan.decoding import Samples
from gradtight.recipes.hifigan.exchange.spectrograms import Spectrogram
from gradtight.recipes.hifigan.generator import Generator, reach
from gradtight.recipes.hifigan.mel import LogMel, whole_frames
from gradtight.recipes.hifigan.presets import Preset

_BLOCK_FRAMES = 1024


class Vocoder(nn.Module):
    """Maps audio (batch, 1, frames * hop) to the generator's rendering of it."""

    def __init__(self, preset: Preset) -> None:
        super().__init__()
        self.preset = preset
        self.mel = LogMel(preset)
        self.generator = Generator(preset)

    @property
    def device(self) -> torch.device:
        return self.mel.window.device

    def forward(self, audio: Tensor) -> Tensor:
        rendered: Tensor = self.generator(self.mel(audio))
        return rendered

    def whole_frames(self, audio: Samples) -> Tensor:
        return whole_frames(audio, self.preset).to(self.device)

    def render(self, spectrogram: Spectrogram, first: int, frames: int) -> Tensor:
        """Those frames as audio (1, 1, frames * hop)."""
        rendered: Tensor = self.generator(torch.from_numpy(spectrogram.read(first, frames))[None].to(self.device))
        return rendered

    @torch.no_grad()
    def blocks(self, recording: Recording, frames: int = _BLOCK_FRAMES) -> Iterator[Tensor]:
        """What one pass over the whole recording would give, a block at a time, in constant memory."""
        hop = self.preset.hop
        context = reach(self.preset) + math.ceil(self.preset.fft_size / hop)
        for first, end, kept in _spans(recording.length, frames * hop, context * hop):
            yield self(self.whole_frames(recording.read(first, end - first))).flatten()[kept]

    @torch.no_grad()
    def spectrogram_blocks(self, spectrogram: Spectrogram, frames: int = _BLOCK_FRAMES) -> Iterator[Tensor]:
        """The same for a spectrogram."""
        for first, end, kept in _spans(spectrogram.frames, frames, reach(self.preset)):
            yield self.render(spectrogram, first, end - first).view(-1, self.preset.hop)[kept].flatten()


def _spans(length: int, block: int, context: int) -> Iterator[tuple[int, int, slice]]:
    """Where each block begins and ends with its context, and the block's place within that."""
    for start in range(0, length, block):
        first, end = max(0, start - context), min(start + block + context, length)
        yield first, end, slice(start - first, min(start + block, end) - first)
