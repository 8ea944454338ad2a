"""Resynthesis of the recordings left out of training: a figure, and samples to hear and see."""

from typing import Any

import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from torch import Tensor, nn

import gradtight as gt
from gradtight.recipes import replicas
from gradtight.recipes.hifigan.audio import Recording
from gradtight.recipes.hifigan.data import opening
from gradtight.recipes.hifigan.exchange.pairs import Pairs
from gradtight.recipes.hifigan.mel import LogMel
from gradtight.recipes.hifigan.vocoder import Vocoder
from gradtight.recipes.reading import BrokenFileError
from gradtight.recipes.settings import Settings


def validate(
    vocoder: Vocoder, recordings: list[Recording], given: Pairs, settings: Settings, step: int
) -> dict[str, Any]:
    """The mean over recordings of the loss's mel distance, and the first one's samples. The ranks share the work."""
    mel = LogMel(vocoder.preset, full_band=True).to(vocoder.device)
    sum_and_count = torch.zeros(1, 2, device=vocoder.device)
    samples: dict[str, Any] = {}
    for recording in recordings[replicas.rank() :: replicas.count()]:
        real, fake = _real_and_fake(vocoder, recording, given)
        mels = mel(real)[0], mel(fake)[0]
        sum_and_count[0, 0] += nn.functional.l1_loss(*mels)
        sum_and_count[0, 1] += 1
        if recording is recordings[0]:
            gt.Audio(real, recording.rate).save(settings.samples / "real.wav")
            samples[".wav"] = gt.Audio(fake, recording.rate)
            samples[".png"] = _draw(*mels, step, seconds=real.numel() / recording.rate)
    total, count = gt.gather(sum_and_count).sum(dim=0)
    return {"mel_l1": float(total / count), **samples}


def _real_and_fake(vocoder: Vocoder, recording: Recording, given: Pairs) -> tuple[Tensor, Tensor]:
    """A mean over fewer recordings would look like progress, or like a setback."""
    try:
        real = vocoder.whole_frames(opening(recording))
        if given:
            return real, vocoder.render(given[recording.path], 0, real.numel() // vocoder.preset.hop)
        return real, vocoder(real)
    except BrokenFileError as error:
        raise gt.GradtightError(f"{error}, and validation needs it: restore it, and go on with --resume.") from None


def _draw(real: Tensor, fake: Tensor, step: int, seconds: float) -> gt.Image:
    figure = Figure(figsize=(8, 4), dpi=90, layout="constrained")
    panels = figure.subplots(2, sharex=True)
    low, high, extent = float(real.min()), float(real.max()), (0, seconds, 0, len(real))
    for axes, mel, title in zip(panels, (real, fake), ("real", f"generated at step {step}"), strict=True):
        axes.imshow(mel.cpu().numpy(), "magma", origin="lower", aspect="auto", vmin=low, vmax=high, extent=extent)
        axes.set(title=title, ylabel="mel band")
    panels[1].set(xlabel="seconds")
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    return gt.Image(canvas.buffer_rgba())
