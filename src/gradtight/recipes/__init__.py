"""Complete trainers, written against the public API alone."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gradtight.recipes.hifigan.exchange.inference import LoadedVocoder

__all__ = ["load_vocoder"]


def load_vocoder(model: str | os.PathLike[str]) -> "LoadedVocoder":
    """A module in eval mode, on the CPU, from log-mel spectrograms (batch, bands, frames) to (batch, 1, samples).

    `model` is a run, a `g_XXXXXXXX` of the official HiFi-GAN with its `config.json` beside it, or a folder of
    Transformers' `SpeechT5HifiGan`. The module's `sample_rate`, `hop` and `bands` say what it takes and gives.
    """
    # Imported late, because the command line lists the presets of this package without loading torch.
    from gradtight.recipes.hifigan.exchange import stored
    from gradtight.recipes.hifigan.exchange.inference import LoadedVocoder

    return LoadedVocoder(stored.find(Path(model).expanduser()))
