"""A stored generator as a module for other programs."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from gradtight import GradtightError
from gradtight.recipes.hifigan.exchange.stored import Stored
from gradtight.recipes.hifigan.mel import shape_fault


class LoadedVocoder(nn.Module):
    """Maps log-mel spectrograms (batch, bands, frames) to audio (batch, 1, frames * hop) at `sample_rate`."""

    def __init__(self, model: Stored) -> None:
        super().__init__()
        self.sample_rate, self.hop, self.bands = model.preset.sample_rate, model.preset.hop, model.preset.bands
        self.generator = model.generator()
        # Weight norm only serves training, and would be computed anew at each call.
        for layer in list(self.generator.modules()):
            if parametrize.is_parametrized(layer):
                with torch.enable_grad():  # or the weight would become a buffer
                    parametrize.remove_parametrizations(layer, "weight")
        self.eval()

    def forward(self, spectrogram: Tensor) -> Tensor:
        if not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
            self._check(spectrogram)
        audio: Tensor = self.generator(spectrogram)
        return audio

    def _check(self, spectrogram: Tensor) -> None:
        if spectrogram.ndim != 3:
            raise GradtightError(f"The vocoder takes (batch, bands, frames), and not {tuple(spectrogram.shape)}.")
        if fault := shape_fault(spectrogram.shape[1], spectrogram.shape[2], self.bands):
            raise GradtightError(f"The spectrogram {fault}.")
        if not spectrogram.isfinite().all():
            raise GradtightError("The spectrogram is not finite: it holds NaN or infinity.")
